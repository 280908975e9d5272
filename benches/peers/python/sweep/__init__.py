"""ndwire alone, over sizes, types and counts that nobody tuned it for."""

//! Histograms of times, as a plot and as a log.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use plotters::prelude::*;

/// A name, and times in nanoseconds.
pub type Series<'a> = (&'a str, &'a Histogram<u64>);

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const FONT: &str = "sans-serif";
const POINTS_PER_NINE: f64 = 40.0;

/// Draws time against percentile as SVG. Each further nine of the percentile is as wide as the
/// last, and a line ends where its samples do.
pub fn plot(title: &str, series: &[Series<'_>]) -> Result<String> {
    let lines = Vec::from_iter(series.iter().map(|(_, nanos)| points(nanos)));
    let (mut nines, mut least, mut most) = (1f64, f64::INFINITY, 0f64);
    for &(x, y) in lines.iter().flatten() {
        (nines, least, most) = (nines.max(x), least.min(y), most.max(y));
    }
    ensure!(least <= most, "there are no times to draw");
    let (least, most) = (least / 1.3, most * 1.3);

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (860, 480)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, (FONT, 22))
        .margin(16)
        .margin_right(40)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d(
            0.0..nines.ceil(),
            (least..most).log_scale().with_key_points(ticks(least, most)),
        )?;
    chart
        .configure_mesh()
        .x_desc("Percentile")
        .x_labels(nines.ceil() as usize + 1)
        .x_label_formatter(&|&nines| percentile_label(nines))
        .y_label_formatter(&|&nanos| time_label(nanos))
        .label_style((FONT, 16))
        .max_light_lines(0)
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.12))
        .draw()?;
    for (((name, _), line), colour) in series.iter().zip(lines).zip(COLOURS.iter().cycle()) {
        let style = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(line, style))?
            .label(*name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font((FONT, 16))
        .background_style(WHITE.mix(0.85))
        .draw()?;
    area.present()?;
    drop(chart);
    drop(area);
    Ok(svg)
}

/// Pairs of a percentile, as its count of nines, and a time.
fn points(nanos: &Histogram<u64>) -> Vec<(f64, f64)> {
    if nanos.is_empty() {
        return Vec::new();
    }
    let time_at = |quantile| nanos.value_at_quantile(quantile).max(1) as f64;
    let last = (nanos.len() as f64).log10();
    let steps = (0..(last * POINTS_PER_NINE) as u32).map(|step| f64::from(step) / POINTS_PER_NINE);
    steps
        .map(|nines| (nines, time_at(1.0 - 0.1f64.powf(nines))))
        .chain([(last, time_at(1.0))])
        .collect()
}

/// Round times between two others, closer together the narrower the range is.
fn ticks(least: f64, most: f64) -> Vec<f64> {
    let digits: &[f64] = match most / least {
        ..10.0 => &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0],
        ..10_000.0 => &[1.0, 2.0, 5.0],
        _ => &[1.0],
    };
    let all = (0..13).flat_map(|power| digits.iter().map(move |it| it * 10f64.powi(power)));
    all.filter(|it| (least..=most).contains(it)).collect()
}

fn percentile_label(nines: f64) -> String {
    let decimals = (nines as usize).saturating_sub(2);
    format!("{:.decimals$}%", 100.0 * (1.0 - 0.1f64.powf(nines)))
}

fn time_label(nanos: f64) -> String {
    format!("{:?}", Duration::from_nanos(nanos.round() as u64))
}

/// An HdrHistogram interval log, in which each series is one interval of `duration` that has just
/// ended. Several are tagged with their names; one is not, as readers then need no flag.
pub fn log(title: &str, duration: Duration, series: &[Series<'_>]) -> Result<String> {
    let start = SystemTime::now().checked_sub(duration).context("the run is too long to date")?;
    let (mut text, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let mut writer = IntervalLogWriterBuilder::new()
        .add_comment("[Histogram log format version 1.3]")
        .add_comment(&format!("{title}, in nanoseconds"))
        .with_start_time(start)
        .with_base_time(start)
        // By convention, the column of maxima is in milliseconds.
        .with_max_value_divisor(1e6)
        .begin_log_with(&mut text, &mut serializer)?;
    for (name, nanos) in series {
        let tag = (series.len() > 1).then(|| Tag::new(name).context("a tag must be one word"));
        writer
            .write_histogram(nanos, Duration::ZERO, duration, tag.transpose()?)
            .map_err(|error| anyhow!("cannot encode the times: {error}"))?;
    }
    Ok(String::from_utf8(text)?)
}

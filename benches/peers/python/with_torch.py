"""PyTorch's Adam step on the CPU: as it is by default, and fused."""

from typing import NoReturn

import torch
import workloads
from end import End


def main(end: End) -> NoReturn:
    values = torch.nn.Parameter(torch.zeros(end.element_count))
    values.grad = torch.ones_like(values)
    adam = torch.optim.Adam([values], fused=end.contestant == "torch-fused" or None)
    outcome, count = end.time(adam.step)
    # While the gradient stays the same, each step is as long as the rate.
    expected = torch.tensor(-count * adam.defaults["lr"])
    workloads.check(torch.allclose(values, expected, rtol=1e-3), f"the values are not {expected}")
    end.report(outcome)


if __name__ == "__main__":
    main(End())

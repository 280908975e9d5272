"""Data-parallel fine-tuning of a pretrained model, on nodes that keep it on disk.

Start a node on each host, and then the workers, with a copy of one key from `ndwire keygen`:

    export NDWIRE_KEY_FILE=team.key
    ndwire serve --listen HOST:7200 --data models &
    python finetune.py gpt2 FIRST:7200,SECOND:7200 --worker 0_OR_1 --workers 2 --text notes.txt

A node or a worker that is killed can be started again with the same command.

`gpt2` needs transformers. `resnet` needs timm and scikit-learn, whose digits are E. Alpaydin and
C. Kaynak's "Optical Recognition of Handwritten Digits", from the UCI Machine Learning Repository.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ndwire as nd
import torch
from torch import Tensor, nn

GPT2 = "distilbert/distilgpt2"
RESNET = "timm/resnet18.a1_in1k"
IMAGES_PER_BATCH = 8
TIMEOUT = 300.0


class Task(NamedTuple):
    net: nn.Module
    compute_loss: Callable[[nn.Module], Tensor]
    """Of a random batch."""


def build_gpt2_task(text: Path, token_count: int, dtype: torch.dtype) -> Task:
    """Its output layer is tied to its embedding."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(GPT2)
    tokens = tokenizer(text.read_text(), return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, token_count, token_count)

    def compute_loss(net: nn.Module) -> Tensor:
        batch = windows[torch.randint(len(windows), (1,))]
        loss: Tensor = net(batch, labels=batch).loss
        return loss

    return Task(AutoModelForCausalLM.from_pretrained(GPT2, dtype=dtype), compute_loss)


def build_resnet_task(dtype: torch.dtype) -> Task:
    """It has BatchNorm's running statistics, and its stem is frozen."""
    import timm
    from sklearn.datasets import load_digits  # type: ignore[import-untyped]

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = (pixels / 8 - 1).view(-1, 1, 8, 8).expand(-1, 3, 8, 8)
    net: Any = timm.create_model(f"hf-hub:{RESNET}", pretrained=True, num_classes=10)
    net.conv1.requires_grad_(False)
    net.bn1.requires_grad_(False)

    def compute_loss(net: nn.Module) -> Tensor:
        batch = torch.randint(len(images), (IMAGES_PER_BATCH,))
        logits = net(nn.functional.interpolate(images[batch], size=64).to(dtype))
        return nn.functional.cross_entropy(logits.float(), labels[batch])

    return Task(net.to(dtype), compute_loss)


def build_task(args: argparse.Namespace) -> Task:
    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    if args.task == "gpt2":
        task = build_gpt2_task(args.text, args.tokens, dtype)
    else:
        task = build_resnet_task(dtype)
    task.net.train()
    return task


def compute_gradients(task: Task, step: int, args: argparse.Namespace) -> None:
    torch.manual_seed(step * args.workers + args.worker)
    task.net.zero_grad()
    loss = task.compute_loss(task.net)
    loss.backward()  # type: ignore[no-untyped-call]
    print(f"step {step}: loss {loss.item():.5f}")


def train(task: Task, args: argparse.Namespace) -> None:
    net, rule = task.net, nd.AdamW(lr=args.lr, eps=1e-6)
    with nd.connect(args.servers, worker=args.worker, timeout=TIMEOUT) as ps:
        model = ps.create(args.task, net, updater=nd.Sync(args.workers), rule=rule)
        model.pull(out=net)
        for step in range(model.next_pass, args.steps):
            compute_gradients(task, step, args)
            gradients = {name: it.grad for name, it in net.named_parameters()}
            model.push_pull(gradients, out=net, for_pass=step)
        if args.out:
            model.save(args.out)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="One worker of a fine-tuning run.")
    parser.add_argument("task", choices=["gpt2", "resnet"])
    parser.add_argument("servers", help="HOST:PORT of each node, with commas")
    parser.add_argument("--worker", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="what gpt2 learns")
    parser.add_argument("--tokens", type=int, default=32, help="in each batch of gpt2")
    parser.add_argument("--out", help="a .safetensors file for the trained model")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    train(build_task(arguments), arguments)

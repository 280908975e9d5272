"""One worker of finetune.py's run, under DistributedDataParallel with torch.optim.

Half floats have f32 masters. Its `servers` argument is the address of the process group's store.
"""

import torch
import torch.distributed as distributed
from finetune import build_task, compute_gradients, parse_arguments

args = parse_arguments()
task = build_task(args)
net = task.net
initial = {name: value.clone() for name, value in net.state_dict().items()}
distributed.init_process_group(
    "gloo", f"tcp://{args.servers}", rank=args.worker, world_size=args.workers
)
task = task._replace(net=torch.nn.parallel.DistributedDataParallel(net))
trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
masters = [parameter.detach().float() for parameter in trained]
optimizer = torch.optim.AdamW(masters, lr=args.lr, eps=1e-6)
f32_means = {}


def average_in_f32(_, bucket):
    """DDP itself would round the mean of half floats to their type."""
    for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        f32_means[parameter] = gradient.float() / args.workers
        distributed.all_reduce(f32_means[parameter])
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


if args.dtype != "float32":
    task.net.register_comm_hook(None, average_in_f32)
for step in range(args.steps):
    compute_gradients(task, step, args)
    for parameter, master in zip(trained, masters, strict=True):
        master.grad = f32_means.get(parameter, parameter.grad)
    optimizer.step()
    for parameter, master in zip(trained, masters, strict=True):
        parameter.detach().copy_(master)
if args.out:
    torch.save((initial, net.state_dict()), args.out)
distributed.destroy_process_group()

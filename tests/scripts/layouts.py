"""One model under each of torch's parallel layouts. TEST_FEATURES names the layout, and any variations."""

import functools
import hashlib
import os

import torch
import torch.distributed as dist
from gpus import take_gpu
from harness import FEATURES, OUT, RANK, end_step, hold_checkpoint, note, strike, wait_for_gloo_to_rest
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import torchpass_hpc as tp

STEPS = int(os.environ.get("TEST_STEPS", 12))
WIDTH = int(os.environ.get("TEST_WIDTH", 32))
ROWS = int(os.environ.get("TEST_ROWS", 8))
DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
WORLD = int(os.environ["WORLD_SIZE"])
MICROBATCHES = 4
NOISE = torch.Generator().manual_seed(1)


class Tally:
    """It is registered, and each forward pass of a pipeline changes it."""

    def __init__(self):
        self.counts = torch.zeros(300_000 if "large_tally" in FEATURES else 1)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts.copy_(state["counts"])


TALLY = Tally()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        # Each rank draws its own mask, so what tensor parallelism calls replicated soon differs.
        hidden = self.up(nn.functional.dropout(self.norm(x), 0.1, self.training)).tanh()
        return x + self.down(hidden) / (1 + self.calls.item() / 100)


class Net(nn.Module):
    def __init__(self, depth=2, is_tied=True):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        if is_tied:
            self.last.weight = self.first.weight
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.rarely = nn.Linear(WIDTH, WIDTH) if "unused" in FEATURES else None
        self.uses_all = False

    def forward(self, x):
        if "pipeline" in FEATURES:
            x = x + TALLY.counts.add_(1)[-1].item() / 100
        x = self.first(x + torch.rand((), generator=NOISE).item())
        for block in self.blocks:
            x = block(x)
        return self.last(self.rarely(x) if self.uses_all else x)


class Experts(nn.Module):
    """One on each rank. Rows go to them by all-to-all, in numbers that depend on the data."""

    def __init__(self):
        super().__init__()
        self.dense, self.expert = Net(1), Block()

    def forward(self, x):
        from torch.distributed.nn.functional import all_to_all_single

        x = self.dense(x)
        choice = x[:, :WORLD].argmax(1)
        order, out = choice.argsort(stable=True), choice.bincount(minlength=WORLD)
        back = torch.empty_like(out)
        dist.all_to_all_single(back, out)
        out, back = out.tolist(), back.tolist()
        rows = self.expert(all_to_all_single(x.new_empty(sum(back), WIDTH), x[order], back, out))
        return all_to_all_single(torch.empty_like(x), rows, out, back)[order.argsort()]


def mesh(**sizes):
    return init_device_mesh(DEVICE.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def split_blocks(net, along):
    for block in net.blocks:
        parallelize_module(block, along, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return net


def shard(net, along):
    for module in (*net.blocks, net):
        fully_shard(module, mesh=along)
    return net


def under_ddp():
    static, unused = "static_graph" in FEATURES, "unused" in FEATURES
    model = DistributedDataParallel(
        Net().to(DEVICE),
        bucket_cap_mb=WIDTH * WIDTH * 8 / 2**20,
        static_graph=static,
        find_unused_parameters=unused and not static,
    )
    if "hook" in FEATURES:
        model.register_comm_hook({"errors": {}, "calls": 0}, round_with_feedback)
    return model


def round_with_feedback(state, bucket):
    exact = bucket.buffer() / WORLD + state["errors"].get((bucket.index(), len(bucket.buffer())), 0)
    rounded = exact.bfloat16().float()
    state["errors"][bucket.index(), len(exact)] = exact - rounded
    state["calls"] += 1
    return dist.all_reduce(rounded, async_op=True).get_future().then(lambda done: done.value()[0])


def pipeline(along, wrap):
    from torch.distributed import pipelining

    turns = 2 if "interleaved" in FEATURES else 1
    models = [wrap(Net(1, is_tied=False).to(DEVICE)) for _ in range(turns)]
    stages = [
        pipelining.PipelineStage(
            model,
            along.get_local_rank() + turn * along.size(),
            turns * along.size(),
            DEVICE,
            group=along.get_group(),
        )
        for turn, model in enumerate(models)
    ]
    kind = pipelining.ScheduleInterleaved1F1B if turns > 1 else pipelining.Schedule1F1B
    schedule = kind(stages if turns > 1 else stages[0], MICROBATCHES, loss_fn=nn.functional.mse_loss)

    def run(x, y):
        losses = []
        targets = {"target": y, "losses": losses} if stages[-1].is_last else {}
        schedule.step(*([x] if stages[0].is_first else []), **targets)
        return sum(losses, torch.zeros((), device=DEVICE))

    return nn.ModuleList(models), run


def build():
    """The model, what runs its passes if that is no plain call, and its share of the data."""
    if "pp_dp_tp" in FEATURES:
        meshes = mesh(pp=2, dp=WORLD // 4, tp=2)
        wrap = lambda net: shard(split_blocks(net, meshes["tp"]), meshes["dp"])  # noqa: E731
        return *pipeline(meshes["pp"], wrap), meshes["dp"].get_local_rank()
    if "pipeline" in FEATURES:
        return *pipeline(mesh(pp=WORLD), lambda net: net), 0
    if "fsdp_tp" in FEATURES:
        meshes = mesh(dp=WORLD // 2, tp=2)
        return shard(split_blocks(Net().to(DEVICE), meshes["tp"]), meshes["dp"]), None, RANK // 2
    if "tensor" in FEATURES:
        return split_blocks(Net().to(DEVICE), mesh(tp=WORLD)), None, 0
    if "hsdp" in FEATURES:
        return shard(Net().to(DEVICE), mesh(replicate=WORLD // 2, shard=2)), None, RANK
    if "fsdp2" in FEATURES:
        return shard(Net().to(DEVICE), mesh(dp=WORLD)), None, RANK
    if "fsdp1" in FEATURES:
        from torch.distributed.fsdp import FullyShardedDataParallel, wrap

        options = {
            "auto_wrap_policy": wrap.ModuleWrapPolicy({Block}),
            "use_orig_params": "original" in FEATURES,
        }
        return FullyShardedDataParallel(Net(), device_id=DEVICE, **options), None, RANK
    if "experts" in FEATURES:
        net = Experts().to(DEVICE)
        own = [
            name for name, _ in (*net.named_parameters(), *net.named_buffers()) if name.startswith("expert")
        ]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, own)
        return DistributedDataParallel(net), None, RANK
    return under_ddp(), None, RANK


def register(model, optimizer):
    from torch.distributed.checkpoint import state_dict as states

    if "pipeline" in FEATURES:
        tp.register(tally=TALLY)
    if not FEATURES & {"get_state_dict", "full_state"}:
        tp.register(model=model, optimizer=optimizer)
        return
    options = states.StateDictOptions(full_state_dict="full_state" in FEATURES)

    def load(tree):
        states.set_state_dict(
            model, optimizer, model_state_dict=tree[0], optim_state_dict=tree[1], options=options
        )

    tp.register(save=lambda: states.get_state_dict(model, optimizer, options=options), load=load)


def gather_in_state_dict(module, state, prefix, _):
    state[prefix + "up.weight"] = state[prefix + "up.weight"].full_tensor()


def checkpoint(model, step, group, earlier):
    import torch.distributed.checkpoint as dcp

    class SlowWriter(dcp.FileSystemWriter):
        def write_data(self, *args):
            hold_checkpoint(step)
            return super().write_data(*args)

    if earlier:
        earlier.result()
    save = dcp.async_save if "async_save" in FEATURES else dcp.save
    done = save(model.state_dict(), storage_writer=SlowWriter(OUT / f"checkpoint{step}"), process_group=group)
    return done if "async_save" in FEATURES else None


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def main():
    torch.manual_seed(0)
    if DEVICE.type == "cuda":
        torch.use_deterministic_algorithms(True)
        dist.init_process_group("cpu:gloo,cuda:nccl", device_id=take_gpu())
    else:
        dist.init_process_group("gloo")
    model, run, share = build()
    if "gathering_hook" in FEATURES:
        model.blocks[0].register_state_dict_post_hook(gather_in_state_dict)
    make_optimizer = torch.optim.AdamW
    if "zero" in FEATURES:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        make_optimizer = functools.partial(ZeroRedundancyOptimizer, optimizer_class=make_optimizer)
    optimizer = make_optimizer(
        model.parameters(), lr=1e-2 * (1 + RANK * ("own_rates" in FEATURES)), foreach=False
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    register(model, optimizer)
    tp.register(scheduler=scheduler, noise=NOISE)
    checkpoints = dist.new_group(backend="gloo") if FEATURES & {"async_save", "save"} else None
    saving = None
    torch.manual_seed(100 + RANK)

    for step in tp.steps(range(STEPS)):
        x = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(step * 100 + share)).to(DEVICE)
        with tp.step():
            strike(step, "forward")
            is_last = "micro_batches" not in FEATURES or step % 2
            if "micro_batches" in FEATURES:
                model.set_requires_gradient_sync(is_last)
            if "unused" in FEATURES:
                model.module.uses_all = "static_graph" not in FEATURES and (step + RANK) % 4 == 0
            if run:
                loss = run(x, x.cos())
            else:
                loss = nn.functional.mse_loss(model(x), x.cos())
                loss.register_hook(lambda _, step=step: strike(step, "backward"))
                loss.backward()
            if is_last:
                optimizer.step()
                strike(step, "optimizer")
                scheduler.step()
                optimizer.zero_grad()
            if "validate" in FEATURES:
                with torch.no_grad():
                    loss = loss + model(x).mean()
            if "stale" in FEATURES:
                optimizer.param_groups[0]["params"][0].detach().mul_(0.99)
            if "coalesced" in FEATURES:
                sums = functional.all_reduce_coalesced(
                    [loss.detach().repeat(20_000)] * 2, "sum", dist.group.WORLD
                )
                loss = sums[0][0] + sums[1][0]
        if checkpoints and step % 4 == 1:
            saving = checkpoint(model, step, checkpoints, saving)
        end_step(step, local(loss))

    if saving:
        saving.result()
    with torch.no_grad():
        tensors = [local(each) for each in (*model.parameters(), *model.buffers())]
    weights = hashlib.sha256(b"".join(each.contiguous().numpy().tobytes() for each in tensors)).hexdigest()
    note("final", weights=weights, tensors=len(tensors), next_draw=torch.rand(1, device=DEVICE).item())
    dist.barrier()
    wait_for_gloo_to_rest()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

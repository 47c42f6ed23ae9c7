"""A plain loop that logs to all trackers, in the ways that scripts do."""

import time

import torch
import torch.distributed as dist
from harness import FEATURES, RANK, end_step, strike
from regression import make_dataset, make_model
from reporting import EPOCHS, STEPS_AN_EPOCH, finish
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import torchpass_hpc as tp

if RANK == 0:
    import mlflow
    import tensorboardX
    import wandb
    from torch.utils.tensorboard import SummaryWriter

dist.init_process_group("gloo")
torch.manual_seed(RANK)
model = torch.nn.parallel.DistributedDataParallel(make_model())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(make_dataset(4 * STEPS_AN_EPOCH), 4, shuffle=True)
is_late = "late" in FEATURES
if RANK == 0:
    board, board_x = SummaryWriter(f"boards/{time.time_ns()}"), tensorboardX.SummaryWriter("boards/x")
    board.add_scalar("set-up", 1)
if RANK == 0 and "database" in FEATURES:
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
if RANK == 0 and not is_late:
    wandb.init(project="toy", config={"rate": 0.01}).log({"set-up": 1})
    mlflow.start_run(experiment_id=mlflow.create_experiment("toy"))
    mlflow.log_param("began", time.time())


def log(name, value, step):
    if RANK == 0:
        if wandb.run is None:
            wandb.init(project="toy")
        wandb.log({f"early {name}": value}, commit=False)
        wandb.log({name: value})
        board.add_scalar(name, value, step)
        board.add_scalars("both", {name: value}, step)
        board_x.add_scalar(name, value, step)
        mlflow.log_metric(name, value, step)
        mlflow.log_metrics({f"unnumbered {name}": value}, synchronous=False)


def train(step, inputs, targets):
    loss = mse_loss(model(inputs), targets)
    log("loss", loss.item(), step)
    if RANK == 0 and step in (1, 2, 4, 8):
        options = {"serialization_format": "pickle", "pip_requirements": []}
        mlflow.pytorch.log_model(model.module, name="best", step=step, **options)
    strike(step, "forward")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    end_step(step, loss.item())


if "library" in FEATURES:
    tp.register(model=model, optimizer=optimizer)
    for epoch in tp.epochs(range(EPOCHS)):
        log("epoch", epoch, epoch)
        for index, batch in tp.steps(loader):
            with tp.step():
                train(epoch * STEPS_AN_EPOCH + index, *batch)
else:
    for epoch in range(EPOCHS):
        if not is_late:
            log("epoch", epoch, epoch)
        for index, batch in enumerate(loader):
            train(epoch * STEPS_AN_EPOCH + index, *batch)
if RANK == 0:
    board.close()
    board_x.close()
    wandb.finish()
    mlflow.flush_async_logging()
    mlflow.end_run()
finish(model)

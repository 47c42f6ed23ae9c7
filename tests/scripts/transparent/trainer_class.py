"""A Trainer whose loops are in different methods, with one method for training and evaluation."""

import dataclasses
import enum

import harness
import torch
import toy


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclasses.dataclass
class Meter:
    total: float = 0.0
    count: int = 0

    def update(self, value):
        self.total, self.count = self.total + value, self.count + 1


class Trainer:
    batches_seen = 0

    def __init__(self):
        self.model = toy.model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02, momentum=0.9)
        self.loaders = {True: toy.loader(), False: toy.loader(16)}
        self.phase, self.step, self.history = Phase.WARM, 0, []

    def _run_batch(self, x, y, is_training):
        Trainer.batches_seen += 1
        loss = (self.model(x) - y).square().mean() * self.phase.value
        if is_training:
            self.optimizer.zero_grad()
            try:
                loss.backward()
            except RuntimeError:
                harness.note("final", swallowed=self.step)
            harness.strike(self.step, "optimizer")
            self.optimizer.step()
            harness.end_step(self.step, loss.item())
            self.step += 1
            self.phase = Phase.MAIN if self.step > 2 else self.phase
        return loss.item()

    def _run_epoch(self, epoch, is_training):
        meter = Meter()
        self.loaders[is_training].sampler.set_epoch(epoch)
        self.model.train(is_training)
        for x, y in self.loaders[is_training]:
            with torch.set_grad_enabled(is_training):
                meter.update(self._run_batch(x, y, is_training))
        return toy.mean_over_ranks(meter.total / meter.count)

    def train(self, epochs):
        for epoch in range(epochs):
            before = self._run_epoch(epoch, is_training=False)
            self.history.append({"before": before, "during": self._run_epoch(epoch, is_training=True)})


def main():
    toy.start()
    trainer = Trainer()
    trainer.train(3)
    harness.note("final", history=trainer.history, seen=Trainer.batches_seen)
    harness.finish(trainer.model)


if __name__ == "__main__":
    main()

from collections import defaultdict, deque

import harness


class Log:
    def __init__(self):
        self.windows = defaultdict(lambda: deque(maxlen=4))

    def log_every(self, iterable, frequency):
        for number, item in enumerate(iterable):
            yield item
            if number % frequency == 0:
                self.windows["printed"].append(number)


def train_one_epoch(model, optimizer, loader, epoch):
    log = Log()
    for number, (x, y) in enumerate(log.log_every(loader, 2), epoch * len(loader)):
        loss = (model(x) - y).square().mean()
        optimizer.zero_grad()
        (loss / (1 + sum(log.windows["loss"]))).backward()
        harness.strike(number, "optimizer")
        optimizer.step()
        log.windows["loss"].append(loss.item())
        harness.end_step(number, loss.item())
    return {name: list(values) for name, values in log.windows.items()}

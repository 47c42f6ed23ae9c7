"""The step is handed to the function that has the inner loop. The first release counted the outer one."""

import common
import torch


def sweep(rows, function):
    total = 0.0
    for x in rows:
        total += function(x)
    return total


def main():
    model, optimizer, scheduler = common.build(torch.device("cpu"))

    def learn(x):
        return common.train_step(model, optimizer, scheduler, x, 0.5)

    for step in range(18):
        common.end_step(step, sweep(torch.rand(2, 2, common.WIDTH), learn))
    common.finish(model)


if __name__ == "__main__":
    main()

import making

model, optimizer = making.set_up()
for step in range(14):
    making.train(model, optimizer, step)

import harness  # noqa: E402

harness.finish(model)

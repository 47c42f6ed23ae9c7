import making


def main():
    model, optimizer = making.set_up()

    import harness

    import torchpass_hpc as tp

    tp.register(model=model, optimizer=optimizer)
    for step in tp.steps(range(14)):
        with tp.step():
            making.train(model, optimizer, step)
    harness.finish(model)


main()

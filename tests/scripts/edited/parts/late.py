def weight(step):
    return 1 + step % 3

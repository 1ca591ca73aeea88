import time


def make(width, depth):
    def step(stages):
        time.sleep(0.002 + 0.0005 * depth)
        return width * (depth + 1)

    return step

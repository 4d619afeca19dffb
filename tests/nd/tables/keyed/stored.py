"""The tables whose checkpoints and files are in tests/stored/, after their third step."""

import nd

BATCHES = [[1, -2, 2**62], [1, 3], [5], [1, -2], [7, 3]]


def make(**options):
    table = nd.Table(None, 2, capacity=4, **options)
    schedule = nd.optim.Schedule("exp", gamma=0.8)
    return table, nd.optim.AdamW([table], lr=0.1, weight_decay=0.5, schedule=schedule)


def make_in_eight_bits():
    table = nd.Table(None, 4, capacity=4, seed=5, sparse=True)
    return table, nd.optim.Adam([table], lr=0.1, state_dtype="int8")


def train(table, optimizer, batches):
    for ids in batches:
        with nd.autograd.record():
            loss = (table(ids) ** 2).sum()
        loss.backward()
        optimizer.step()
    return table

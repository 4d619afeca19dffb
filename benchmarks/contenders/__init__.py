"""Each library's way to do each workload. These run in the peers' Pythons, 3.8 included.

A contender is a function that sets a workload up and returns two more: one takes a step, and the
other reads the weights as a NumPy array. One that trains a model adds a third, for the last loss.
"""

"""Turns a graph and its arrays into steps that are ready to run.

lowering lists the instructions; the passes in simplifying and fusion make fewer of them;
ordering places the in-place writes; buffers finds the memory; program ties these together.
"""

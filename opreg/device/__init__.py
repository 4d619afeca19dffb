"""Devices, their memory, their random numbers, and the threads of the CPU."""

"""A short training run of the parameter "w", for the tests of sym.optim."""

import numpy as np

import sym

SLICE = sym.optim.GradientSlice("ids", "rows")


class Training:
    def __init__(self, opt, weight, grad="g", dtype="float32", init=None):
        self.opt, self.dtype, self.ws = opt, dtype, sym.Workspace()
        self.net, self.init = sym.Net("train"), init or sym.Net("init")
        opt(self.net, self.init, "w", grad)
        self.ws["w"] = np.array(weight, dtype)
        self.ws.run(self.init)

    def __getitem__(self, name):
        return self.ws[name].asnumpy()

    def step(self, values, ids=None):
        """Feeds a dense gradient, or rows for some ids, and returns the new weight."""
        self.ws["g" if ids is None else "rows"] = np.array(values, self.dtype)
        if ids is not None:
            self.ws["ids"] = np.array(ids, "int64")
        self.ws.run(self.net)
        return self["w"]

"""MXNet's and Caffe2's own update rules, and the formulas that all rules are made of."""

"""Caffe2's nets, and the workspaces that run them."""

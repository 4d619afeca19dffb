"""The names and defaults under which MXNet and Caffe2 offer the rules."""

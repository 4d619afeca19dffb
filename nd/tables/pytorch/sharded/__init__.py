"""Tables that are spread over the ranks of torch.distributed.

A rank's share is an ordinary table, behind the layer's own Parameter. A lookup fetches rows from
their owners. The backward pass stays on its rank, and the step sends the gradients to the owners.
"""

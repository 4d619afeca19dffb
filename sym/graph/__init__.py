"""What Symbol is built from: nodes, their composition, inference and gradients."""

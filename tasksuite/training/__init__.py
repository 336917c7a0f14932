"""Meta-training: recipes, batch sources, gradients, optimizers and checkpoints."""

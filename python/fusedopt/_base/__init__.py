"""What every optimizer class shares: options, state, checkpoints and the step itself."""

"""What every command of the benchmark uses: its options, the device, the clock and the machine."""

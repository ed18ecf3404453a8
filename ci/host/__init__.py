"""What the build machine provides: a cache, a container engine, images and toolchains."""

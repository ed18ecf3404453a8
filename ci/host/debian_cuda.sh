#!/bin/sh
# Writes CUDA 11.8 to standard output as a tar file in NVIDIA's layout.
#
# Neither conda-forge nor PyPI has this nvcc; Debian 12 does. The script runs on any Debian, with a
# private apt state, so it needs no root and installs nothing.
set -eu
exec 3>&1 1>&2

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial cache files cuda/bin cuda/lib64 cuda/nvvm/bin cuda/nvvm/libdevice

codename=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
# shellcheck disable=SC2016 # apt expands these fields
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $codename" "Component: main" | head -n 1)
: "${mirror:?apt has no source for Debian $codename main}"
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
echo "deb [arch=amd64 signed-by=$keyring] $mirror bookworm main non-free" >sources.list

private_apt() {
    apt-get -q -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" \
        -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=3 "$@"
}
private_apt update
private_apt download nvidia-cuda-toolkit nvidia-cuda-dev libcudart11.0 \
    libcu++-dev libcub-dev libthrust-dev

# The maths libraries are most of the 2 GB, and the kernels use none of them.
for package in ./*.deb; do
    dpkg-deb --fsys-tarfile "$package" |
        tar -x -C files --exclude='libcu[bfprs]*.a' --exclude='libn*.a'
done

private=files/usr/lib/nvidia-cuda-toolkit
cp -RL "$private/bin/nvcc" "$private/bin/crt" cuda/bin
for tool in bin2c cudafe++ cuobjdump fatbinary nvdisasm nvlink ptxas; do
    cp "files/usr/bin/$tool" cuda/bin
done
for library in cudadevrt cudart_static culibos; do
    cp "files/usr/lib/x86_64-linux-gnu/lib$library.a" cuda/lib64
done
# Nothing links this one, but CMake knows a toolkit by it.
cp files/usr/lib/x86_64-linux-gnu/libcudart.so cuda/lib64
cp "$private/bin/cicc" cuda/nvvm/bin
cp "$private"/libdevice/*.bc cuda/nvvm/libdevice
mv files/usr/include cuda/include
cat >cuda/bin/nvcc.profile <<'PROFILE'
TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(TOP)/nvvm/bin:$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64"
PROFILE
tar -c -C cuda . >&3

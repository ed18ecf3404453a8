# Every wheel that the project ships. The builds, the workflows, the advice of
# `python -m fusedopt.info` and the tables in docs/wheels.md all come from this file.
# docs/releasing.md explains the keys. After an edit, run `ci/factory generate`.

toolkits:
  "11.8":
    source: debian
    gcc: "11.4"
    driver: "450.80.02"
    archs: [sm_60, sm_61, sm_70, sm_75, sm_80, sm_86, sm_89, sm_90]
    ptx: [compute_60, compute_90]
  "12.1":
    source: conda-forge
    gcc: "11.4"
    driver: "525.60.13"
    archs: [sm_60, sm_61, sm_70, sm_75, sm_80, sm_86, sm_89, sm_90]
    ptx: [compute_90]
  "12.4":
    source: conda-forge
    gcc: "11.4"
    driver: "525.60.13"
    archs: [sm_60, sm_61, sm_70, sm_75, sm_80, sm_86, sm_89, sm_90]
    ptx: [compute_90]
  "12.6":
    source: conda-forge
    gcc: "11.4"
    driver: "525.60.13"
    archs: [sm_60, sm_61, sm_70, sm_75, sm_80, sm_86, sm_89, sm_90]
    ptx: [compute_90]
  "12.8":
    source: conda-forge
    gcc: "11.4"
    driver: "525.60.13"
    archs: [sm_60, sm_61, sm_70, sm_75, sm_80, sm_86, sm_89, sm_90, sm_100, sm_120]
    ptx: [compute_90]
  "12.9":
    source: conda-forge
    gcc: "11.4"
    driver: "525.60.13"
    archs: [sm_60, sm_61, sm_70, sm_75, sm_80, sm_86, sm_89, sm_90, sm_100, sm_120]
    ptx: [compute_90]
    aarch64:
      gcc: "14.3"
      archs: [sm_75, sm_80, sm_90, sm_100, sm_120]
  "13.0":
    source: conda-forge
    gcc: "11.4"
    driver: "580.65.06"
    archs: [sm_75, sm_80, sm_86, sm_89, sm_90, sm_100, sm_120]
    ptx: [compute_90]
    aarch64:
      gcc: "14.3"
      archs: [sm_75, sm_80, sm_90, sm_100, sm_120]
  "13.2":
    source: conda-forge
    gcc: "11.4"
    driver: "580.65.06"
    archs: [sm_75, sm_80, sm_86, sm_89, sm_90, sm_100, sm_120]
    ptx: [compute_90]
    aarch64:
      gcc: "14.3"
      # sm_87 is Jetson Orin, which the runtime for Arm servers serves from this CUDA on.
      archs: [sm_75, sm_80, sm_87, sm_90, sm_100, sm_120]

# The `fusedopt` wheel. It is built for every Python that a pair uses.
base: {cuda: "12.9", glibc: "2.17", aarch64: true}

torch:
  "1.13": {default_cuda: "11.7", cxx11_abi: false, glibc: "2.17", pythons: ["3.9", "3.10", "3.11"]}
  "2.0": {default_cuda: "11.7", cxx11_abi: false, glibc: "2.17", pythons: ["3.9", "3.10", "3.11"]}
  "2.1": {default_cuda: "12.1", cxx11_abi: false, glibc: "2.17", pythons: ["3.9", "3.10", "3.11"]}
  "2.2": {default_cuda: "12.1", cxx11_abi: false, glibc: "2.17", pythons: ["3.9", "3.10", "3.11", "3.12"]}
  "2.3": {default_cuda: "12.1", cxx11_abi: false, glibc: "2.17", pythons: ["3.9", "3.10", "3.11", "3.12"]}
  "2.4": {default_cuda: "12.1", cxx11_abi: false, glibc: "2.17", pythons: ["3.9", "3.10", "3.11", "3.12"]}
  "2.5": {default_cuda: "12.4", cxx11_abi: false, glibc: "2.17", pythons: ["3.9", "3.10", "3.11", "3.12", "3.13"]}
  "2.6": {default_cuda: "12.4", cxx11_abi: false, glibc: "2.17", pythons: ["3.9", "3.10", "3.11", "3.12", "3.13"]}
  "2.7": {default_cuda: "12.6", cxx11_abi: true, glibc: "2.28", pythons: ["3.9", "3.10", "3.11", "3.12", "3.13"]}
  "2.8": {default_cuda: "12.8", cxx11_abi: true, glibc: "2.28", pythons: ["3.9", "3.10", "3.11", "3.12", "3.13"]}
  "2.9": {default_cuda: "12.8", cxx11_abi: true, glibc: "2.28", pythons: ["3.10", "3.11", "3.12", "3.13", "3.14"]}
  "2.10": {default_cuda: "12.8", cxx11_abi: true, glibc: "2.28", pythons: ["3.10", "3.11", "3.12", "3.13", "3.14"]}
  "2.11": {default_cuda: "13.0", cxx11_abi: true, glibc: "2.28", pythons: ["3.10", "3.11", "3.12", "3.13", "3.14"]}
  "2.12": {default_cuda: "13.0", cxx11_abi: true, glibc: "2.28", pythons: ["3.10", "3.11", "3.12", "3.13", "3.14"]}
  "2.13": {default_cuda: "13.0", cxx11_abi: true, glibc: "2.28", pythons: ["3.10", "3.11", "3.12", "3.13", "3.14"]}
  "2.14": {default_cuda: "13.0", cxx11_abi: true, glibc: "2.28", pythons: ["3.10", "3.11", "3.12", "3.13", "3.14"]}
  "2.15": {default_cuda: "13.2", cxx11_abi: true, glibc: "2.28", pythons: ["3.11", "3.12", "3.13", "3.14", "3.15"]}
  "2.16": {default_cuda: "13.2", cxx11_abi: true, glibc: "2.28", pythons: ["3.11", "3.12", "3.13", "3.14", "3.15"]}

# One pair for each CUDA build that PyTorch offers of a release. Pull requests build those marked
# `smoke`.
pairs:
  - {torch: "1.13", cuda: "11.6", toolkit: "11.8", pythons: ["3.9", "3.10"]}
  - {torch: "1.13", cuda: "11.7", toolkit: "11.8"}
  - {torch: "2.0", cuda: "11.7", toolkit: "11.8"}
  - {torch: "2.0", cuda: "11.8"}
  - {torch: "2.1", cuda: "11.8", smoke: true}
  - {torch: "2.1", cuda: "12.1"}
  - {torch: "2.2", cuda: "11.8"}
  - {torch: "2.2", cuda: "12.1"}
  - {torch: "2.3", cuda: "11.8"}
  - {torch: "2.3", cuda: "12.1"}
  - {torch: "2.4", cuda: "11.8"}
  - {torch: "2.4", cuda: "12.1"}
  - {torch: "2.4", cuda: "12.4"}
  - {torch: "2.5", cuda: "11.8"}
  - {torch: "2.5", cuda: "12.1"}
  - {torch: "2.5", cuda: "12.4"}
  - {torch: "2.6", cuda: "11.8"}
  - {torch: "2.6", cuda: "12.4"}
  - {torch: "2.6", cuda: "12.6", cxx11_abi: true, glibc: "2.28", aarch64: true}
  - {torch: "2.7", cuda: "11.8"}
  - {torch: "2.7", cuda: "12.6"}
  - {torch: "2.7", cuda: "12.8", aarch64: true}
  - {torch: "2.8", cuda: "12.6"}
  - {torch: "2.8", cuda: "12.8"}
  - {torch: "2.8", cuda: "12.9", aarch64: true}
  - {torch: "2.9", cuda: "12.6", aarch64: true}
  - {torch: "2.9", cuda: "12.8", aarch64: true}
  - {torch: "2.9", cuda: "12.9", aarch64: true}
  - {torch: "2.9", cuda: "13.0", aarch64: true}
  - {torch: "2.10", cuda: "12.6", aarch64: true}
  - {torch: "2.10", cuda: "12.8", aarch64: true}
  - {torch: "2.10", cuda: "12.9", aarch64: true}
  - {torch: "2.10", cuda: "13.0", aarch64: true}
  - {torch: "2.11", cuda: "12.6", aarch64: true}
  - {torch: "2.11", cuda: "12.8", aarch64: true}
  - {torch: "2.11", cuda: "12.9", aarch64: true}
  - {torch: "2.11", cuda: "13.0", aarch64: true}
  - {torch: "2.12", cuda: "12.6", aarch64: true}
  - {torch: "2.12", cuda: "12.9", aarch64: true}
  - {torch: "2.12", cuda: "13.0", aarch64: true}
  - {torch: "2.12", cuda: "13.2", aarch64: true}
  - {torch: "2.13", cuda: "12.6", aarch64: true}
  - {torch: "2.13", cuda: "12.9", aarch64: true}
  - {torch: "2.13", cuda: "13.0", aarch64: true}
  - {torch: "2.13", cuda: "13.2", aarch64: true}
  - {torch: "2.14", cuda: "12.6", aarch64: true}
  - {torch: "2.14", cuda: "13.0", aarch64: true}
  - {torch: "2.14", cuda: "13.2", aarch64: true}
  - {torch: "2.15", cuda: "13.2", aarch64: true}
  - {torch: "2.16", cuda: "13.2", aarch64: true, smoke: true}

"""Which environment variables may change after torch is imported without anyone being able to tell."""

# Native libraries read these as they load, where no Python hook can see it.
READ_BY_NATIVE_CODE = (
    "ATEN_",
    "BLIS_",
    "C10_",
    "CUDA_",
    "DNNL_",
    "GLIBC_",
    "GLOG_",
    "GOMP_",
    "GOTO",
    "INTEL_",
    "I_MPI_",
    "KINETO_",
    "KMP_",
    "LANG",
    "LC_",
    "LD_",
    "MALLOC_",
    "MKL",
    "MPI_",
    "NPY_",
    "NUMPY_",
    "OMPI_",
    "OMP_",
    "ONEDNN_",
    "OPENBLAS_",
    "PYTHON",
    "PYTORCH_",
    "TORCH_",
    "TZ",
)

# Read only when a process group, a device or another library is first used.
READ_LATE = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_VISIBLE_DEVICES",
    "GLOO_",
    "HF_",
    "LOCAL_RANK",
    "MASTER_",
    "NCCL_",
    "RANK",
    "TOKENIZERS_",
    "TORCH_NCCL_",
    "TORCHPASS_",
    "TRANSFORMERS_",
    "WANDB_",
    "WORLD_SIZE",
)


def differing(first: dict[str, str], second: dict[str, str]) -> list[str]:
    return sorted({name for name, _ in first.items() ^ second.items()})

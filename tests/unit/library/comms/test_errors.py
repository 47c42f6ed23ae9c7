"""An error is a fault by where it was raised, not by its text alone."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from torchpass_hpc.comms import errors
from torchpass_hpc.comms.errors import classify

CLOSED = "[/gloo/transport/tcp/pair.cc:547] Connection closed by peer"
TIMED_OUT = "[/gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 1800000ms for recv operation"


def from_torch(text, name):
    """Whole, as torch 2.10 puts it together. Later releases leave out the last line."""
    return (
        f"CUDA error: {text}\n"
        f"Search for `{name}' in https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html "
        "for more information.\n"
        "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below "
        "might be incorrect.\n"
        "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    )


ECC = from_torch("uncorrectable ECC error encountered", "cudaErrorECCUncorrectable")
NVLINK = from_torch(
    "uncorrectable NVLink error detected during the execution", "cudaErrorNvlinkUncorrectable"
)
ASSERT = from_torch("device-side assert triggered", "cudaErrorAssert")
BAD_GRID = from_torch("invalid configuration argument", "cudaErrorInvalidConfiguration")
NO_MEMORY = from_torch("out of memory", "cudaErrorMemoryAllocation")
CAPTURING = from_torch(
    "operation not permitted when stream is capturing", "cudaErrorStreamCaptureUnsupported"
)
TRITON = "Triton Error [CUDA]: an illegal memory access was encountered"
TRANSFORMER_ENGINE = (
    "/TransformerEngine/transformer_engine/common/gemm/cublaslt_gemm.cu:412 in function cublas_gemm: "
    "CUDA Error: unspecified launch failure"
)
CUDNN = "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"
CUBLAS = (
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling "
    "`cublasSgemm( handle, opa, opb, m, n, k, &alpha, a, lda, b, ldb, &beta, c, ldc)`"
)


def from_new_nccl(call, result, last=""):
    """A plain RuntimeError, as are all that NCCL's new backend raises when an operation is begun."""
    return f"{call}: {result} \nNCCL Last Error: {last}"


PEER_GONE = from_new_nccl("NCCL Async Error", "remote process exited or there was a network error")
NO_LINK = from_new_nccl("NCCL AllReduce failed", "unhandled system error")
MISUSED = from_new_nccl("NCCL Send failed", "invalid usage")
NO_BUFFERS = from_new_nccl("NCCL GroupEnd failed", "unhandled cuda error", "Cuda failure 2 'out of memory'")


def caught(function, *arguments):
    with pytest.raises(Exception) as raised:
        function(*arguments)
    return raised.value


def throw(error):
    raise error


def by_the_script(text):
    return caught(throw, RuntimeError(text))


def by_native_code(text):
    return caught(lambda: torch._assert_async(torch.tensor(False), text))


@pytest.mark.parametrize(
    ("make", "text", "kind"),
    [
        (by_native_code, CLOSED, "communication"),
        (by_native_code, TIMED_OUT, "hang"),
        (by_native_code, "NCCL operation timed out", "hang"),
        (dist.DistBackendError, "NCCL timeout in: NCCLUtils.cpp:1", "hang"),
        *((by_native_code, text, "communication") for text in (PEER_GONE, NO_LINK, "NCCL operation failed")),
        *((by_native_code, text, None) for text in (MISUSED, NO_BUFFERS)),
        *(
            (by_native_code, text, "device")
            for text in (ECC, NVLINK, TRITON, TRANSFORMER_ENGINE, CUDNN, CUBLAS)
        ),
        *((torch.AcceleratorError, text, None) for text in (ASSERT, BAD_GRID, NO_MEMORY)),
        (by_native_code, "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", None),
        (by_native_code, "the reward server: Connection reset by peer", None),
        (by_native_code, "CUDA error: out of memory", None),
        (by_native_code, "CUDA error: device-side assert triggered", None),
        (by_the_script, "upload failed: Connection reset by peer", None),
        (by_the_script, "Timed out waiting for the reward server", None),
        (by_the_script, f"the reward server says: {CLOSED}", None),
        (by_the_script, f"the reward server says: {ECC}", None),
        (dist.DistBackendError, "NCCL error: unhandled system error", "communication"),
        (dist.DistBackendError, "Caught DistBackendError in DataLoader worker process 0", None),
        (torch.AcceleratorError, ECC, "device"),
        (ConnectionResetError, "Connection reset by peer", None),
    ],
)
def test_hardware_errors_are_told_from_the_scripts(make, text, kind):
    error, wrapped, followed = make(text), ValueError("the step failed"), ValueError("the step failed")
    wrapped.__cause__ = followed.__context__ = error
    assert classify(error) == classify(wrapped) == classify(followed) == kind


@pytest.mark.parametrize(
    ("error", "lasting", "kind"),
    [
        (RuntimeError("FIND was unable to find an engine to execute this computation"), ECC, "device"),
        (ValueError("a library's own words"), NVLINK, "device"),
        (dist.DistBackendError("NCCL error: unhandled cuda error"), ECC, "device"),
        (torch.AcceleratorError(CUBLAS), ASSERT, None),
        (ValueError("the script's mistake"), CAPTURING, None),
        (KeyboardInterrupt(), ECC, None),
    ],
)
def test_a_gpu_that_goes_on_failing_decides_whatever_the_text(monkeypatch, error, lasting, kind):
    streams = {1: SimpleNamespace(query=lambda: throw(torch.AcceleratorError(lasting)))}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", streams.__contains__)
    monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
    assert classify(error) == kind


def test_the_scripts_own_error_in_a_backward_pass_stays_its_own():
    loss = torch.ones((), requires_grad=True) * 2
    loss.register_hook(lambda _: throw(RuntimeError("Connection reset by peer")))
    assert classify(caught(loss.backward)) is None


def test_the_errors_of_another_services_store_are_the_scripts():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    client = dist.TCPStore("127.0.0.1", server.port, timeout=timedelta(seconds=10))
    timed_out = caught(client.wait, ["never"], timedelta(milliseconds=1))
    del server
    lost = caught(client.get, "never")
    assert (type(timed_out), type(lost)) == (dist.DistStoreError, dist.DistNetworkError)
    assert classify(timed_out) is classify(lost) is None


def test_after_an_abort_a_broken_connection_is_its_echo(monkeypatch):
    monkeypatch.setattr(errors, "is_aborted", lambda: True)
    assert classify(by_the_script("Connection reset by peer")) == "communication"
    assert classify(by_the_script("mat1 and mat2 shapes cannot be multiplied")) is None

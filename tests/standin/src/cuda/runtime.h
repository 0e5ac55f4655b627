// What the entry points of the CUDA runtime and of the driver share.
//
// This folder has those that torch and Triton use. One that is missing reaches NVIDIA's runtime,
// which finds no driver and returns an error.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string>

#include "device.h"

namespace standin {

// Each sets the thread's last error, and returns it.
cudaError_t fail(cudaError_t);
cudaError_t fail(const std::string& why);

// As with the real driver, both are false in a child that was forked after the first call.
bool started();
bool open_context();  // On the thread's current device.

// The host waits, and then gets the fault that is pending, if any.
cudaError_t synchronize(const Clock&);

bool is_pinned(const void* address);

// A stream that waits for a captured event becomes part of that capture.
void join_capture(Stream&, Graph*);

}  // namespace standin

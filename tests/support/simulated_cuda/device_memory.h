// The simulated devices' memory, and the events that tests listen to. Part of device.cpp.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_unique.h>
#include <ATen/ops/arange.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <numeric>
#include <set>

using namespace at;
using c10::IValue;
using torch::jit::Stack;

namespace {

constexpr int MOST_DEVICES = 8;
int device_count = MOST_DEVICES;
thread_local DeviceIndex current = 0;

// Events

void (*listener)(const char* kind, const char* what, int64_t amount) = nullptr;

void note(const char* kind, const std::string& what, int64_t amount = 1) {
    if (listener) listener(kind, what.c_str(), amount);
}

void violation(const std::string& what) {
    TORCH_CHECK(listener, "simulated CUDA: ", what);
    note("violation", what);
}

// A non-blocking copy to the host only arrives once the host has waited, so reading it earlier
// gives garbage.
std::mutex copies_lock;
auto& copies_under_way = *new std::vector<std::pair<Tensor, Tensor>>;

void deliver_copies() {
    std::lock_guard held(copies_lock);
    for (auto& [target, values] : copies_under_way) target.copy_(values);
    copies_under_way.clear();
}

void wait_for_device(const std::string& why) {
    note("sync", why);
    deliver_copies();
}

// Memory

struct Usage {
    int64_t live = 0, peak = 0, capacity = INT64_MAX;
};
std::mutex memory_lock;
Usage usage[MOST_DEVICES];

struct Block {
    Storage host;
    int64_t charged;
    DeviceIndex device;
};

// Host memory becomes the device's. Sizes are rounded as by torch's caching allocator.
DataPtr charge(Storage host, DeviceIndex device) {
    int64_t size = (host.nbytes() + 511) / 512 * 512;
    std::lock_guard held(memory_lock);
    Usage& used = usage[device];
    TORCH_CHECK_WITH(OutOfMemoryError, size <= used.capacity - used.live,
                     "CUDA out of memory. Tried to allocate ", size,
                     " bytes. Of the simulated GPU's ", used.capacity, ", ", used.live,
                     " are in use.");
    used.peak = std::max(used.peak, used.live += size);
    auto release = [](void* context) {
        std::unique_ptr<Block> block(static_cast<Block*>(context));
        std::lock_guard held(memory_lock);
        usage[block->device].live -= block->charged;
    };
    return {host.mutable_data(), new Block{host, size, device}, release, Device(kCUDA, device)};
}

Storage uninitialised(size_t size) {
    Storage host(Storage::use_byte_size_t(), size, c10::GetDefaultCPUAllocator());
    if (size) memset(host.mutable_data(), 0xff, size);  // NaN in every floating-point type
    return host;
}

struct DeviceAllocator : Allocator {
    DataPtr allocate(size_t size) override { return charge(uninitialised(size), current); }
    void copy_data(void* to, const void* from, size_t size) const override {
        memcpy(to, from, size);
    }
} device_allocator;

struct PinnedAllocator : DeviceAllocator {
    static inline auto& blocks = *new std::map<const void*, Storage>;

    DataPtr allocate(size_t size) override {
        Storage host = uninitialised(std::max<size_t>(size, 1));
        std::lock_guard held(memory_lock);
        blocks[host.data()] = host;
        auto release = [](void* start) {
            std::lock_guard held(memory_lock);
            blocks.erase(start);
        };
        return {host.mutable_data(), host.mutable_data(), release, Device(kCPU)};
    }

    static bool holds(const void* start) {
        std::lock_guard held(memory_lock);
        return blocks.count(start);
    }
} pinned_allocator;

Tensor view_on(Storage storage, const Tensor& like) {
    auto key = storage.device_type() == kCUDA ? DispatchKey::CUDA : DispatchKey::CPU;
    Tensor view =
        at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
    return view;
}

// The same bytes as a CPU tensor, which keeps them alive.
Tensor on_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    const Storage& owner = tensor.storage();
    DataPtr bytes(
        owner.mutable_data(), new Storage(owner),
        [](void* kept) { delete static_cast<Storage*>(kept); }, Device(kCPU));
    Storage alias(Storage::use_byte_size_t(), owner.nbytes(), std::move(bytes),
                  c10::GetDefaultCPUAllocator(), true);
    return view_on(alias, tensor);
}

// Takes over the memory of a CPU kernel's result.
Tensor on_device(const Tensor& result, int64_t device) {
    const Storage& host = result.storage();
    return view_on(Storage(Storage::use_byte_size_t(), host.nbytes(), charge(host, device),
                           &device_allocator, true),
                   result);
}

void resize_storage(const Tensor& tensor, int64_t size) {
    const Storage& storage = tensor.storage();
    DataPtr bytes = charge(uninitialised(size), tensor.get_device());
    if (size_t kept = std::min<size_t>(size, storage.nbytes()))
        memcpy(bytes.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(bytes));
    storage.set_nbytes(size);
}

}  // namespace

// CUDA devices made of host memory. Each operation runs torch's CPU kernel on the same bytes, under
// CUDA's rules. Load this before torch is imported, for the hooks, and call `install` afterwards.
#include "device_memory.h"

namespace {

// Rules

using Names = std::set<std::string_view>;
const Names SYNCHRONOUS = {"_local_scalar_dense",
                           "nonzero",
                           "masked_select",
                           "equal",
                           "bincount",
                           "_unique",
                           "_unique2",
                           "unique_dim",
                           "unique_consecutive"};
const Names INDEXING = {"index", "_index_put_impl_"};
// CUDA sums these in float32, as widening does, and many CPUs would take a hundred times as long in
// bfloat16.
const Names PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"};
// These touch no values, and their CPU kernels take any device's tensors.
const Names METADATA = {"as_strided",      "view", "_reshape_alias", "unfold", "view_as_real",
                        "view_as_complex", "set_", "is_set_to",      "resize_"};

// These read only the elements of their first operand that an index names, or write only those.
const Names GATHERING = {"index", "index_select", "gather", "take"};
const Names SCATTERING = {"_index_put_impl_", "index_add_", "index_copy_", "scatter_", "scatter_add_"};

int64_t bytes_of(const Tensor& tensor) {
    return std::min<int64_t>(tensor.numel() * tensor.element_size(), tensor.storage().nbytes());
}

// The least traffic of a kernel: it reads each operand once, and writes each result once.
int64_t traffic(const std::string& name, std::vector<int64_t> read, int64_t written) {
    if (name == "zero_" || name == "fill_" || read.empty()) return written;
    if (GATHERING.count(name)) read[0] = std::min(read[0], written);
    if (SCATTERING.count(name) && read.size() > 1)
        read[0] = written = std::min(written, *std::max_element(read.begin() + 1, read.end()));
    return std::accumulate(read.begin(), read.end(), written);
}

bool is_narrow(const Tensor& tensor) {
    return tensor.scalar_type() == kBFloat16 || tensor.scalar_type() == kHalf;
}

bool repeats(const Tensor& values) {
    return std::get<0>(at::_unique(values)).numel() < values.numel();
}

// CUDA adds by index with atomics: in an order that changes from run to run, rounding after each
// term.
void check_atomics(const std::string& name, ArrayRef<IValue> args) {
    bool by_row = name.starts_with("index_add") || name.starts_with("index_reduce");
    bool scattered = name.starts_with("scatter");
    if (!(by_row || scattered) || !is_narrow(args[0].toTensor())) return;
    if (scattered && !name.starts_with("scatter_add") && !(args.size() > 4 && args[4].isString()))
        return;
    Tensor targets = args[2].toTensor();
    if (scattered) {
        const Tensor& into = args[0].toTensor();
        targets =
            at::arange(into.numel(), kLong).view(into.sizes()).gather(args[1].toInt(), targets);
    }
    if (repeats(targets)) violation("low-precision atomic sum in " + name);
}

template <class Visit>
IValue each_tensor(const IValue& value, Visit&& visit) {
    if (value.isTensor())
        return value.toTensor().defined() ? IValue(visit(value.toTensor())) : value;
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    auto list = value.toList().copy();
    for (size_t at = 0; at < list.size(); at++) list.set(at, each_tensor(list.get(at), visit));
    return list;
}

// Kernels

struct HostCall {
    std::string name;
    std::optional<Device> device;
    std::vector<std::pair<Tensor, Tensor>> aliases;  // the device's tensor, and the host's

    void meet(Device other) {
        if (device && *device != other)
            violation("mixed devices in " + name + ": " + device->str() + ", " + other.str());
        device = other;
    }

    Tensor argument(const Tensor& tensor, bool is_written, bool is_index) {
        if (is_index && tensor.scalar_type() == kBool) wait_for_device(name + " by a mask");
        if (tensor.is_cpu()) {
            if (is_index)
                wait_for_device(name + " by host indices");
            else if (tensor.dim() || is_written)
                violation("mixed devices in " + name + ": cpu, cuda");
            return tensor;
        }
        meet(tensor.device());
        for (auto& [original, alias] : aliases)
            if (original.is_same(tensor)) return alias;
        return aliases.emplace_back(tensor, on_host(tensor)).second;
    }

    // The kernel may have resized an output.
    void settle() {
        for (auto& [original, alias] : aliases) {
            if (alias.storage().data() != original.storage().data()) {
                original.storage().set_data_ptr_noswap(charge(alias.storage(), device->index()));
                original.storage().set_nbytes(alias.storage().nbytes());
            }
            if (alias.sizes() != original.sizes())
                original.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(),
                                                                      alias.strides());
        }
    }

    Tensor result(const Tensor& tensor) {
        for (auto& [original, alias] : aliases) {
            if (alias.is_same(tensor)) return original;
            if (alias.storage().is_alias_of(tensor.storage()))
                return view_on(original.storage(), tensor);
        }
        return on_device(tensor, device ? device->index() : current);
    }
};

std::string name_of(const OperatorHandle& op) {
    return op.schema().name().substr(strlen("aten::"));
}

void run_on_host(const OperatorHandle& op, Stack* stack) {
    const auto& schema = op.schema();
    HostCall call{name_of(op)};
    size_t first = stack->size() - schema.arguments().size();
    bool widens = PRODUCTS.count(call.name) && schema.overload_name().empty();
    std::optional<ScalarType> narrow;
    std::vector<int64_t> read;
    int64_t written = 0;
    for (size_t at = 0; at < schema.arguments().size(); at++) {
        const auto& declared = schema.arguments()[at];
        bool is_written = declared.alias_info() && declared.alias_info()->isWrite();
        bool is_index = INDEXING.count(call.name) && declared.name() == "indices";
        IValue& value = (*stack)[first + at];
        if (value.isDevice()) value = Device(kCPU);
        value = each_tensor(value, [&](const Tensor& tensor) {
            if (!declared.is_out()) read.push_back(bytes_of(tensor));
            return call.argument(tensor, is_written, is_index);
        });
        if (widens && at == 0 && is_narrow(value.toTensor()))
            narrow = value.toTensor().scalar_type();
        if (narrow && value.isTensor()) {
            TORCH_CHECK(value.toTensor().scalar_type() == *narrow, call.name,
                        " was given two types");
            value = value.toTensor().to(kFloat);
        }
    }
    auto args = torch::jit::last(*stack, schema.arguments().size());
    check_atomics(call.name, args);
    if (SYNCHRONOUS.count(call.name) || (call.name == "repeat_interleave" && args[1].isNone()))
        wait_for_device(call.name);
    auto has_values = [](auto& pair) { return pair.first.numel() > 0; };
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    call.settle();
    for (size_t at = first; at < stack->size(); at++)
        (*stack)[at] = each_tensor((*stack)[at], [&](const Tensor& tensor) {
            Tensor result = call.result(narrow ? tensor.to(*narrow) : tensor);
            written += bytes_of(result);
            return result;
        });
    if (call.name != "_local_scalar_dense" &&
        std::any_of(call.aliases.begin(), call.aliases.end(), has_values)) {
        note("kernel", call.name);
        note("bytes", call.name, traffic(call.name, read, written));
    }
}

void run_as_it_is(const OperatorHandle& op, Stack* stack) {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> type, std::optional<Layout>,
             std::optional<Device> device, std::optional<bool>,
             std::optional<MemoryFormat> format) {
    c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_generic(sizes, &device_allocator, DispatchKeySet(DispatchKey::CUDA),
                                     c10::dtype_or_default(type), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> type,
                     std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
    c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_strided_generic(sizes, strides, &device_allocator,
                                             DispatchKeySet(DispatchKey::CUDA),
                                             c10::dtype_or_default(type));
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
    if (!target.numel()) return target;
    note("kernel", "copy_");
    note("bytes", "copy_", bytes_of(source) + bytes_of(target));
    if (source.is_cpu()) {
        non_blocking ? deliver_copies() : wait_for_device("copy to the device");
    } else if (target.is_cpu() && non_blocking && PinnedAllocator::holds(target.storage().data())) {
        std::lock_guard held(copies_lock);
        copies_under_way.emplace_back(view_on(target.storage(), target), on_host(source).clone());
        return target;
    } else if (target.is_cpu()) {
        wait_for_device("copy to the host");
    }
    on_host(target).copy_(on_host(source));
    return target;
}

// The device as torch's core sees it: one stream, on which work is done when its call returns.

struct Guard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
    Device getDevice() const override { return {kCUDA, current}; }
    Device exchangeDevice(Device device) const override {
        return {kCUDA, std::exchange(current, device.index())};
    }
    void setDevice(Device device) const override { current = device.index(); }
    void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
    DeviceIndex deviceCount() const noexcept override { return device_count; }
    Stream getStream(Device device) const noexcept override {
        return Stream(Stream::DEFAULT, device);
    }
    Stream getDefaultStream(Device device) const override { return getStream(device); }
    Stream exchangeStream(Stream stream) const noexcept override { return stream; }
    void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
    void block(void*, const Stream&) const override {}
    bool queryEvent(void*) const override { return true; }
    bool isStreamCapturing(const Stream&) const { return false; }
};

struct Hooks : CUDAHooksInterface {
    void init() const override {}
    bool hasCUDA() const override { return true; }
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    DeviceIndex deviceCount() const override { return device_count; }
    DeviceIndex getCurrentDevice() const override { return current; }
    bool isPinnedPtr(const void* start) const override { return PinnedAllocator::holds(start); }
    Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};

// Preferred, so that they also displace those of a CUDA build.
const bool hooked = [] {
    CUDAHooksRegistry()->Register(
        "CUDAHooks", [](CUDAHooksArgs) { return std::make_unique<Hooks>(); },
        c10::REGISTRY_PREFERRED);
    return true;
}();

struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" {

void install(int devices) {
    device_count = devices;
    c10::impl::registerDeviceGuard(kCUDA, new Guard);
    c10::SetAllocator(kCUDA, &device_allocator, UINT8_MAX);
    Silence silence;  // torch warns when a kernel is replaced
    c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    auto& aten =
        *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
    for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
        auto op = c10::Dispatcher::singleton().findSchema(name);
        if (!op || !name.name.starts_with("aten::")) continue;
        bool has_kernel = op->hasKernelForDispatchKey(DispatchKey::CPU) ||
                          op->hasKernelForDispatchKey(DispatchKey::CUDA);
        if (METADATA.count(name_of(*op)) && has_kernel)
            aten.impl(c10::toString(name).c_str(),
                      torch::CppFunction::makeFromBoxedFunction<&run_as_it_is>());
        else if (has_kernel || name.name.starts_with("aten::_foreach_"))
            aten.impl(c10::toString(name).c_str(),
                      torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
    aten.impl("empty.memory_format", empty);
    aten.impl("empty_strided", empty_strided);
    aten.impl("copy_", copy);
    aten.impl("record_stream", [](Tensor&, Stream) {});

    auto& own =
        *new torch::Library(torch::Library::DEF, "simulated", std::nullopt, __FILE__, __LINE__);
    auto define = [&](const char* schema, auto function) {
        own.def(schema, torch::dispatch(DispatchKey::CompositeImplicitAutograd, function));
    };
    define("on_host(Tensor tensor) -> Tensor", on_host);
    define("on_device(Tensor result, int device) -> Tensor", on_device);
    define("resize_storage(Tensor tensor, int size) -> ()", resize_storage);
    define("note(str kind, str what, int amount=1) -> ()",
           [](std::string kind, std::string what, int64_t amount) {
               note(kind.c_str(), what, amount);
           });
    define("violation(str what) -> ()", [](std::string what) { violation(what); });
    define("wait_for_device(str why) -> ()", [](std::string why) { wait_for_device(why); });
}

void listen_with(void (*function)(const char*, const char*, int64_t)) { listener = function; }
int current_device() { return current; }
void set_device(int device) { current = device; }
Usage* usage_of(int device) { return &usage[device]; }
}

// The two objects through which torch's core reaches CUDA, for one device that has one stream.
// Ops run as they are called, so there is never anything to switch or to wait for.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {
namespace {

const Device kOnlyDevice(kCUDA, 0);
const c10::Stream kOnlyStream(c10::Stream::DEFAULT, kOnlyDevice);

// The base class has the index -1, where torch expects "cuda" to resolve to "cuda:0".
struct OneDeviceGuard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return kOnlyDevice; }
  Device exchangeDevice(Device) const override { return kOnlyDevice; }
  c10::Stream getStream(Device) const noexcept override { return kOnlyStream; }
  c10::Stream getDefaultStream(Device) const override { return kOnlyStream; }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return kOnlyStream; }

  // Autograd orders its streams with events.
  void record(void**, const c10::Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

// torch looks its hooks up by this name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }  // makes CUDA the current accelerator
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, OneDeviceGuard);
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

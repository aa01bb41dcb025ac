#pragma once

// A workspace scope as an allocator. Freeing does nothing, and a container must end before its scope does.

#include <cstddef>
#include <limits>
#include <memory_resource>
#include <new>
#include <type_traits>

#include "gradwire/workspace.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

/// For std::pmr containers. The scope must have host memory.
class ScratchResource final : public std::pmr::memory_resource {
 public:
  explicit ScratchResource(Workspace::Scope& scope);

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* /*data*/, std::size_t /*bytes*/, std::size_t /*alignment*/) override {}
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  Workspace::Scope& scope_;
};

/// For Thrust: ScratchAllocator<char> in an execution policy, and ScratchAllocator<T, thrust::device_ptr> in
/// a device_vector. Standard containers take it too, if the scope's memory is the host's.
template <class T, template <class> class Pointer = std::add_pointer_t>
class ScratchAllocator {
 public:
  using value_type = T;
  using pointer = Pointer<T>;
  template <class Other>
  struct rebind {  // NOLINT(readability-identifier-naming): the standard's name.
    using other = ScratchAllocator<Other, Pointer>;
  };

  explicit ScratchAllocator(Workspace::Scope& scope) : scope_(&scope) {}
  template <class Other>
  ScratchAllocator(const ScratchAllocator<Other, Pointer>& other) : scope_(&other.scope()) {}

  [[nodiscard]] pointer allocate(std::size_t count) {
    static_assert(alignof(T) <= Buffer::alignment);
    if (count > std::numeric_limits<std::int64_t>::max() / sizeof(T)) throw std::bad_array_new_length();
    const auto bytes = static_cast<std::int64_t>(count * sizeof(T));
    return pointer(static_cast<T*>(scope_->allocate(DType::uint8, bytes).view().data));
  }
  void deallocate(pointer /*data*/, std::size_t /*count*/) noexcept {}

  [[nodiscard]] Workspace::Scope& scope() const { return *scope_; }
  friend bool operator==(const ScratchAllocator&, const ScratchAllocator&) = default;

 private:
  Workspace::Scope* scope_;
};

}  // namespace gradwire

#pragma GCC visibility pop

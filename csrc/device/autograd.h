// What a kernel needs to know of the autograd call around it.
#pragma once

#include <c10/util/python_stub.h>

#include <array>
#include <optional>
#include <string>

#include "hlo/ops.h"
#include "trace/node.h"

namespace torch_tpu::device {

/// That of an op called now, before its operands are known.
trace::Origin current_origin();

/// One of PyTorch's thread-local objects, which autograd hands on to its threads, or null.
PyObject* object_in_context(const std::string& key);

/// The key under which Python keeps the innermost `torch.tpu.precision` among those objects.
inline constexpr const char* kPrecisionKey = "torch_tpu.precision";

/// The Python objects that stand for each hlo::Precision there. They are only compared.
void set_precision_objects(const std::array<const void*, 3>& objects);

/// Call it where a block begins or ends: the ops before it keep their precision.
void note_precision_change();

/// The precision chosen with `torch.tpu.precision`. A gradient has that of its forward op.
std::optional<hlo::Precision> scoped_precision();

/// The precision that PyTorch's own settings ask for.
hlo::Precision global_precision();

/// The same for `torch.tpu.distributed.spmd_safe`, with the object that says that it is in force.
inline constexpr const char* kSpmdKey = "torch_tpu.spmd_safe";
void set_spmd_object(const void* object);
bool in_spmd_region();
/// The same object under this key promises nothing: ranks that differ after all are only slower.
inline constexpr const char* kLikelyAlikeKey = "torch_tpu.likely_alike";
bool ranks_are_likely_alike();

}  // namespace torch_tpu::device

// A remedy for a fault of XLA's CPU compiler.
#pragma once

#include <string>
#include <string_view>

namespace torch_tpu::hlo {

/// A builder's text, in which each dynamic_update_slice has its update in a buffer of its own.
///
/// Otherwise the compiler may fuse the update's computation into the write, and then overwrite
/// elements that it has yet to read. That takes a change of shape beside the write, which its own
/// rewrites can put there, so no search of the text finds every case. A barrier does not stop the
/// fusion, and a call that may not be inlined does.
///
/// A write to an argument, such as a cache, is itself such a call. The compiler would repeat it in
/// each op that reads its result, and then need a copy of the whole argument.
std::string with_separate_updates(std::string_view text);

}  // namespace torch_tpu::hlo

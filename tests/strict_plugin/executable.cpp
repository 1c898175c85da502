#include "strict_plugin/executable.h"

#include <algorithm>
#include <array>
#include <future>
#include <set>

#include "base/protobuf.h"
#include "strict_plugin/module.h"
#include "strict_plugin/profiler.h"
#include "strict_plugin/settings.h"

namespace torch_tpu::strict {
namespace {

using Arguments = std::span<Buffer* const>;

std::vector<Shape> output_shapes(const pjrt::Executable& inner) {
  const auto types =
      PJRT_CALL(inner.plugin(), Executable_OutputElementTypes, .executable = inner.get());
  const auto sizes =
      PJRT_CALL(inner.plugin(), Executable_OutputDimensions, .executable = inner.get());
  std::vector<Shape> shapes;
  for (const int64_t* dims = sizes.dims; shapes.size() < types.num_output_types;) {
    const int64_t* first = std::exchange(dims, dims + sizes.dim_sizes[shapes.size()]);
    shapes.push_back({types.output_types[shapes.size()], {first, dims}});
  }
  return shapes;
}

std::set<Buffer*> donated_among(Arguments arguments, const Program& program,
                                std::span<const int64_t> kept) {
  std::set<Buffer*> donated;
  for (int64_t index : program.donated) {
    if (std::ranges::find(kept, index) != kept.end()) continue;
    require(index < std::ssize(arguments), "the program takes more arguments");
    donated.insert(arguments[index]);
  }
  std::set<Buffer*> seen;
  for (Buffer* argument : arguments) {
    require(seen.insert(argument).second || !donated.contains(argument),
            "a donated buffer is passed twice");
  }
  return donated;
}

// The CPU plugin has no collectives between processes. So each process is sent the arguments of the
// others, and runs their replicas beside its own.
std::vector<std::future<void>> run_remote_replicas(const Program& program, const Device& device,
                                                   Arguments arguments, size_t outputs,
                                                   int launch_id) {
  const Client& client = device.client;
  std::vector<int64_t> remote;
  for (int64_t id : program.replicas) {
    if (std::ranges::find(client.devices, id, &Device::id) == client.devices.end())
      remote.push_back(id);
  }
  if (remote.empty()) return {};
  require(client.devices.size() == 1, "the strict plugin's collectives need a process a device");
  const std::string tier = program.is_quick ? "quick" : "final";
  std::string own = tier;
  for (const Buffer* argument : arguments) {
    std::string bytes(argument->shape.bytes(), '\0');
    argument->contents()->value().read(std::as_writable_bytes(std::span(bytes)));
    own += protobuf::bytes_field(1, bytes);
  }
  const auto name = [&](int64_t from, int64_t to) {
    return str("launch-", launch_id, '-', from, '-', to);
  };
  for (int64_t id : remote) client.host.send(name(device.id, id), own);
  std::vector<std::future<void>> runs;
  for (int64_t id : remote) {
    PJRT_Device* stand_in = client.inner.devices()[client.topology.other_order(id)];
    const std::string theirs = client.host.receive(name(id, device.id));
    require(theirs.starts_with(tier), "the replicas run different tiers");
    std::vector<pjrt::Buffer> buffers;
    for (const protobuf::Field& field :
         protobuf::fields(std::string_view(theirs).substr(tier.size()))) {
      const Shape& shape = arguments[buffers.size()]->shape;
      require(std::ssize(field.bytes) == shape.bytes(), "the replicas run different programs");
      const pjrt::HostData source{std::span(field.bytes).data()};
      buffers.push_back(client.inner.upload(stand_in, source, shape.type, shape.dims));
    }
    // It starts when it is first waited for, by which time all have arrived.
    runs.push_back(std::async(std::launch::deferred, [=, &program, buffers = std::move(buffers)] {
      std::vector<PJRT_Buffer*> handles;
      for (const pjrt::Buffer& buffer : buffers) handles.push_back(buffer.get());
      program.inner.launch(stand_in, handles, {}, outputs, launch_id).done.wait();
    }));
  }
  for (auto& run : runs)
    run = std::async(std::launch::async, [deferred = std::move(run)]() mutable { deferred.get(); });
  return runs;
}

}  // namespace

LoadedExecutable::LoadedExecutable(std::shared_ptr<const Program> compiled)
    : program(std::move(compiled)),
      memory_(program->memory()),
      outputs_(output_shapes(program->inner.executable())) {
  if (program->text.find("pinned_host") == std::string::npos) return;
  Module module(program->text);
  host_arguments_ = std::move(module.host_arguments);
  host_results_ = std::move(module.host_results);
}

std::shared_ptr<Allocation> LoadedExecutable::code_on(Device& device) {
  const std::scoped_lock lock(mutex_);
  auto& code = code_[&device];
  if (!code) code = std::make_shared<Allocation>(device, memory_.code);
  return code;
}

LoadedExecutable::Launch LoadedExecutable::launch(Device& device, Arguments arguments,
                                                  std::span<const int64_t> kept, int launch_id) {
  require(program->replicas.empty() || std::ranges::count(program->replicas, device.id) == 1,
          "the executable has no replica on device ", device.id);
  Outcome failure;
  std::vector<std::shared_ptr<Contents>> inputs;
  std::vector<PJRT_Buffer*> handles;
  for (const Buffer* argument : arguments) {
    require(&argument->device == &device, "an argument is on another device");
    require(argument->is_on_host == host_arguments_.contains(handles.size()),
            "an argument is in another kind of memory");
    handles.push_back(inputs.emplace_back(argument->contents())->value().get());
    if (!failure) failure = inputs.back()->failure;
  }
  const std::set<Buffer*> donated = donated_among(arguments, *program, kept);
  require(!told_to_fail("launch", program->text), "the launch failed, as STRICT_PLUGIN_FAIL asks");

  const std::array in_use{code_on(device),
                          std::make_shared<Allocation>(device, memory_.temporaries)};
  std::multimap<int64_t, std::shared_ptr<Allocation>> reusable;
  for (const Buffer* each : donated)
    reusable.emplace(each->shape.device_bytes(), each->contents()->memory);
  std::vector<std::shared_ptr<Allocation>> memory;
  for (const Shape& shape : outputs_) {
    if (host_results_.contains(memory.size())) {
      memory.emplace_back();
      continue;
    }
    auto reused = reusable.extract(shape.device_bytes());
    memory.push_back(reused ? reused.mapped()
                            : std::make_shared<Allocation>(device, shape.device_bytes()));
  }

  const auto start = std::chrono::system_clock::now();
  auto others = run_remote_replicas(*program, device, arguments, outputs_.size(), launch_id);
  auto inner = program->inner.launch(device.inner(), handles, kept, outputs_.size(), launch_id);
  for (auto& other : others) other.get();
  for (Buffer* each : donated) each->release();
  if (told_to_fail("run", program->text))
    failure = Error(Error::Kind::Runtime, "the program halted, as STRICT_PLUGIN_FAIL asks");

  Launch launch;
  {
    const auto finished = std::make_shared<pjrt::Event>(std::move(inner.done));
    const std::scoped_lock lock(device.mutex);
    launch.done = device.last_launch = Signal::when(
        [finished, before = device.last_launch, program = program] {
          return (!before || before->ready()) && finished->ready() && !held("run", program->text);
        },
        [=, id = device.id, needed = std::tuple(inputs, in_use, memory)] {
          note_run(id, start);
          finished->wait();
          if (failure) throw Error(*failure);
        });
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const auto contents = std::make_shared<Contents>(std::move(inner.outputs[i]));
    contents->memory = memory[i];
    contents->failure = failure;
    launch.outputs.push_back(std::make_unique<Buffer>(device, outputs_[i], contents, launch.done));
    launch.outputs.back()->is_on_host = host_results_.contains(i);
  }
  return launch;
}

}  // namespace torch_tpu::strict

// The thresholds by which the runtime trades one cost for another, each with its reason. Results do
// not depend on them, beyond rounding. None has been tuned on a chip.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace torch_tpu::policy {

// Where a program ends.

/// Outside training, a loop's iterations are grouped until a launch is worth its cost.
inline constexpr size_t kFewestNodes = 128;
/// What counts as the forward pass of a step that shows no parameters: so many nodes, and one for
/// so many of its backward pass.
inline constexpr size_t kFewestForwardNodes = 4, kMostBackwardNodesPerNode = 8;
/// While autograd holds activations, a cut writes them all out, so only a loop this long is cut.
inline constexpr size_t kLongLoop = 16384;
/// Its parts then have at least this many nodes.
inline constexpr size_t kLongLoopChunk = 1024;
/// A tensor of up to so many parts may hold the keys and values of a model's layers, and going
/// through them is then no loop.
inline constexpr int64_t kMostStackedLayers = 256;
/// Compiled graphs that use nothing again are cut once they hold this many ops.
inline constexpr size_t kHeavyCaptures = 8192;
/// Anything is cut here, which bounds the host's memory and a compile's time.
inline constexpr size_t kMostNodes = 65536;
/// Uploads that only pending nodes still need, which a launch would free.
inline constexpr int64_t kMostStrandedBytes = int64_t{256} << 20;
/// Scalars this near to a backward pass are taken for losses, and every step returns them.
inline constexpr size_t kLossLookBack = 8;
/// An embedding table this large is never padded, and a step that updates it leaves nothing
/// pending.
inline constexpr int64_t kTableBytes = 1 << 22;
/// Each step that has left values pending pins one copy of the weights.
inline constexpr size_t kMostPinnedSteps = 4;

// Tiers.

/// A program of fewer ops gets its final code at once, which takes hardly longer.
inline constexpr size_t kFewestTieredOps = 16;
/// A size that has grown by the same step this often is taken to go on, and its next bucket is
/// compiled in the background once this share of its bound is left.
inline constexpr int kSteadyGrowth = 4;
inline constexpr double kForesight = 1.0 / 3;

// Programs that are launched in parts.

/// Programs are of one loop if they share this much of their kinds of op.
inline constexpr double kResemblance = 0.6;
/// A loop does not settle if so many of its last so many new programs have run only once. A first
/// step, a last one and one that logs are fewer.
inline constexpr int kMostOneOffs = 5;
inline constexpr size_t kFollowedSteps = 8, kFollowedLoops = 16;
/// With fewer nodes and inputs, a program is as quick to compile as a part.
inline constexpr size_t kFewestPartedValues = 12;
/// A program is whole again after so many launches in a row...
inline constexpr int kSettlingStreak = 4;
/// ...or after the first number if they are a third of all that went in parts, or after the second.
inline constexpr int64_t kSettlingLaunches = 8, kManyLaunches = 128;
/// A program of so many nodes is too long if it is a loop of so many trips. No model has as many
/// layers.
inline constexpr size_t kLongProgram = 4096, kFewestTrips = 128;
/// XLA's compile grows faster than the number of a program's results.
inline constexpr size_t kManyResults = 512;
/// A run of ops is worth a part if it comes this often in kFollowedSteps programs, or in a long
/// one.
inline constexpr size_t kFewestRepeats = 8;
/// A longer part would save few launches, and take long to compile.
inline constexpr size_t kMostPartNodes = 128;
/// Repeats are looked for after a program that has brought so many new ops, and so many are taken.
inline constexpr size_t kNewOpsWorthLearning = 4, kRepeatsLearnedAtOnce = 32;
/// The operands of each node that stands for part of a `cat`.
inline constexpr size_t kCatWidth = 16;
/// The parts in flight hold at most one in so many of the device's bytes.
inline constexpr int64_t kPartsInFlightShare = 32;

// Bookkeeping, which the host evaluates.

/// It is so many reads after a program of kFewestNodes, or the upload of a matrix of
/// kLargeTransferBytes. A script with no model runs its small programs on the device.
inline constexpr int64_t kMostBookkeepingReads = 256;
/// The elements of one tensor, as in a batch's mask, and all that are computed. With more the host
/// would take longer than a launch and a wait.
inline constexpr int64_t kMostEvaluatedElements = 1 << 14, kMostEvaluatedWork = 1 << 17;

// Launches and transfers.

/// A read also fetches so many of its launch's other outputs that are this small.
inline constexpr size_t kMostFetchedArrays = 32;
inline constexpr int64_t kMostFetchedBytes = 64;
/// The host's lead over the device. Work in flight holds its memory.
inline constexpr uint64_t kMostInFlight = 4;
/// An upload of this size counts as work in flight too.
inline constexpr int64_t kLargeTransferBytes = 1 << 20;
/// Asking the plugin for its free memory would slow a smaller launch down.
inline constexpr int64_t kSmallLaunchBytes = int64_t{16} << 20;
/// Up to this size a second copy on the host costs less than a wait for the plugin.
inline constexpr size_t kMostStagedBytes = 1 << 16;
/// A smaller storage is read whole for any view of it, which needs no program.
inline constexpr size_t kSmallStorageBytes = 1 << 20;
/// The rows that a sparse product gathers at once. It takes its entries in blocks beyond this.
inline constexpr int64_t kMostGatheredElements = 1 << 24;
/// The rows of a general eigenproblem. Its steps are serial, and their number is the square of
/// this.
inline constexpr int64_t kLargestEigenproblem = 256;
/// More arguments than this go to a TPU as one tuple, as they do from JAX.
inline constexpr size_t kMostUntupledArguments = 2000;
/// A smaller tensor that is offloaded stays on the device. Its copies would cost more than it does.
inline constexpr int64_t kFewestOffloadedBytes = 1 << 16;

// Collectives.

/// A step's collectives are deferred once its backward pass has repeated one of this many before
/// it. A GAN has two kinds of step, and with more, sizes that change at random would often match.
inline constexpr size_t kRememberedSteps = 2;
/// Each step that is new adds 2 to a doubt, up to the second of these, and each repeat takes 1
/// away. From the first on, a repeat is taken for chance, as under a router, and not worth a large
/// compile.
inline constexpr int kTooMuchDoubt = 5, kMostDoubt = 10;
/// A rank that has recorded nothing for this long may be waiting for one that needs its deferred
/// collectives. A shorter pause of a data loader must not cost a step its one program.
inline constexpr std::chrono::milliseconds kLongestDeferral{2000};
/// A weight of this size is gathered by itself, which saves a copy. For a smaller one the copy
/// costs less than the latency of another collective.
inline constexpr int64_t kLargeWeightBytes = 1 << 17;
/// A product of this size is summed over the ranks in so many blocks, each of which still takes far
/// longer to send than to start.
inline constexpr int64_t kLargeSumBytes = 32 << 20, kSummedBlocks = 4;
/// An uneven all-to-all of more rows than the second, narrower than the first, goes by slices,
/// whose sizes are part of its programs. Its indices would outweigh its elements.
inline constexpr int64_t kNarrowestIndexedRow = 16, kMostNarrowRows = 1 << 14;
/// A smaller message goes through the host, which needs no program for its shape.
inline constexpr int64_t kFewestMessageBytes = 1 << 14;
/// A message waits this long for its device to be out of a collective, and then goes through the
/// host. That collective may be waiting for a rank that needs the message.
inline constexpr std::chrono::milliseconds kMessagePatience{20};
/// After this many steps in a row whose ranks differed, the user is told.
inline constexpr int kUnfusedSteps = 8;

// Lowering.

/// The values that are searched for whether a write reads its own target, before it is taken to.
inline constexpr size_t kLongestSearch = 512;
/// Up to this many terms, a float64 product is a sum. By libtpu's count its emulated product costs
/// 200,000 cycles and a second's compile, however small.
inline constexpr int64_t kMostSummedTerms = int64_t{1} << 20;
/// Queries, and keys, from which attention has its mask read and goes to a kernel. In Tokamax's
/// timings the kernel is 1 to 2.5 times as fast as plain XLA there, and they have none below.
inline constexpr int64_t kFewestKernelTokens = 512;
/// Up to this many queries, attention under a mask skips the ends of the keys that none of them
/// sees.
inline constexpr int64_t kMostDecodedQueries = 8;
/// It then takes at least so many keys at a time, and more until one sequence's have so many bytes.
/// A trip of a loop costs microseconds, in which a TPU reads megabytes.
struct KeyBlock {
  int64_t keys, bytes;
};
inline constexpr KeyBlock kKeyBlock{64, 64 << 10}, kKeyBlockOnMatrixUnits{512, 4 << 20};
/// The paged kernel keeps its table in the core's scalar memory, of which this is half.
inline constexpr int64_t kMostPageTableEntries = 1 << 17;
/// Rows from which a grouped product goes to a kernel: its smallest tile.
inline constexpr int64_t kFewestKernelRows = 128;
/// The numbers in a mask, such as a window's width, become part of its program. After this many
/// sets of them for the same ops, they are taken to change with every step, and stay arguments.
inline constexpr size_t kMostAssumptions = 6;
/// A scatter that names each place this often, as a token's experts do, may be as many gathers.
inline constexpr int64_t kMostGathers = 16;
/// From this many chunks of one tensor on, `cat` rearranges that tensor, and reads no chunk.
inline constexpr size_t kFewestJoinedChunks = 4;
/// The rows that the newest matrix units stream past a block of weights while they load the next.
inline constexpr int64_t kMatrixSide = 256;
/// An int4 product scales its groups' sums, and not its weights, if those are this many times
/// fewer.
inline constexpr int64_t kWeightsPerScaledSum = 8;
/// A softmax over fewer words has its logits held whole.
inline constexpr int64_t kFewestBlockedWords = 16384;
/// The tokens in a block of logits. Each block reads and writes the weight's gradient in float32,
/// which a v6e's matrix units hide from about 2,240 rows on.
inline constexpr int64_t kLogitRows = 512, kLogitRowsOnMatrixUnits = 4096;

// Padding.

/// Work that takes no longer than a launch does.
inline constexpr double kFreeWork = 1 << 20;
/// As shares of an average launch's work: what a wider bucket may add, and all that may be wasted.
inline constexpr double kWidening = 0.15, kMostWaste = 0.4;
/// The waste of several sizes multiplies: five that go from 17 to 32 take 24 times the memory.
/// Where arrays would grow by more than this factor and these elements, the buckets are finer.
inline constexpr double kMostSwelling = 4, kSmallSwelling = 1 << 24;
/// Sizes that get exact code first. Two are often all there is: a short last batch, say.
inline constexpr size_t kExactSizes = 2;
/// Collectives cut a step into many programs, of which those of two layers differ only in sizes.
inline constexpr size_t kExactSizesInAJob = 8;
/// After this many exact launches in a row, sizes no longer count as changing.
inline constexpr int64_t kSteadyLaunches = 16;
/// Launches after which a tighter bucket, or exact code, is worth its compile.
inline constexpr int64_t kFrequentLaunches = 32;
/// After this many new structures in a row, the ops that cause them are split off...
inline constexpr int kUnsteadyStreak = 4;
/// ...if that spares this many other nodes a compile for each of theirs.
inline constexpr size_t kFewestSparedNodes = 4;
/// A smaller input is cheap to pad anew, and has no say in the choice of a bucket.
inline constexpr int64_t kCheapRepaddingBytes = 1 << 16;
/// Padding anew goes through the host until either of these has cost about as much as a compile.
inline constexpr int64_t kMostHostRepaddings = 256, kMostHostRepaddingBytes = int64_t{256} << 20;

// What a dry run computes for real.

/// The operands and the result of one op: enough for the token ids and masks of a large batch.
inline constexpr int64_t kMostRecipeBytes = int64_t{32} << 20;
/// All the work behind a float, in which an op counts as at least the second. A model is more.
inline constexpr int64_t kMostArithmeticBytes = int64_t{8} << 20, kLeastOpBytes = 32 << 10;
/// A recipe is followed and freed by recursion.
inline constexpr size_t kDeepestRecipe = 1024;
/// A step that reads this many placeholders is taken to be waiting for one to change.
inline constexpr size_t kMostPlaceholders = 4096;

// Caches. An entry that is dropped costs only the work of making it again.

/// Each takes memory on the chip, and mappings on the CPU plugin.
inline constexpr size_t kLoadedPrograms = 512;
/// These share their code, and so are small.
inline constexpr size_t kPaddedPrograms = 8192;
/// The schedules of programs that are launched in parts, and the scalars that parts have been
/// given.
inline constexpr size_t kSchedules = 128, kUploadedWords = 1024;
/// Those that the host evaluates, at tens of kilobytes each.
inline constexpr size_t kHostPrograms = 256;
/// Programs of the same nodes that return different values.
inline constexpr size_t kProgramVariants = 8;
/// Kinds of program whose sizes are followed. They hold no code.
inline constexpr size_t kFollowedPrograms = 256;
/// Small programs that pad an array anew, and those of one collective.
inline constexpr size_t kRepaddingPrograms = 1024, kCollectives = 4096;
/// Kinds of call, and of view. A model whose sizes change has some for each size.
inline constexpr size_t kSignatures = 16384;
/// The signatures of one part of a compiled graph.
inline constexpr size_t kCapturedSignatures = 1024;
/// The texts of kernels, at tens of kilobytes each.
inline constexpr size_t kKernelTexts = 256;
/// Backward passes whose traces are remembered. Only those that are running matter.
inline constexpr size_t kBackwardPasses = 256;
/// Beyond it, the entries that were used longest ago go.
inline constexpr int64_t kDiskCacheBytes = int64_t{4} << 30;
/// How long an exit waits for autograd's threads, which a daemon thread may keep busy for ever.
inline constexpr std::chrono::seconds kAutogradAtExit{5};

// When the user is told.

/// A silent compile or wait looks like a hang.
inline constexpr std::chrono::seconds kLongCompile{10}, kLongWait{30};
/// Errors that nobody has heard of. Those of threads that have ended would otherwise add up.
inline constexpr size_t kMostFaults = 1024;
/// Compiles that one line causes: of the same ops at other sizes, and of anything.
inline constexpr int kRecompilesOfSameOps = 6, kRecompilesOfAnything = 32;

}  // namespace torch_tpu::policy

// What a Python module holds. This is compiled once for all instruction sets, so it may use no
// inline code or layout that depends on one.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "checks.h"
#include "cpu.h"
#include "model.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace causeway {
namespace {

using Logits = nb::ndarray<nb::numpy, float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Source = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Input = nb::ndarray<nb::ro, float, nb::ndim<3>, nb::device::cpu>;
using Output = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
template <class T>
using Flat = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using ImageTable = nb::ndarray<nb::ro, int, nb::shape<-1, 6>, nb::c_contig, nb::device::cpu>;
using FileRows = nb::ndarray<nb::ro, int64_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>;
using MaybeNorm = std::optional<Norm>;
using Numbers = std::vector<float>;

// The engine's values are read as they are, field by field, so Python builds nothing twice.
template <class T>
void read(nb::handle object, const char* name, T& field) {
  field = nb::cast<T>(object.attr(name));
}

// From a `SequenceParams`, and the tokens and blocks that the prefix cache supplied.
void make_sequence(Sequence* place, nb::handle params, std::vector<int> tokens,
                   std::vector<int> blocks) {
  Sequence sequence{};
  sequence.tokens = std::move(tokens);
  sequence.blocks = std::move(blocks);
  read(params, "prompt_length", sequence.prompt_length);
  read(params, "adapter", sequence.adapter);
  read(params, "is_long", sequence.long_rope);
  read(params, "rope_shift", sequence.rope_shift);
  sequence.alternatives = nb::cast<std::optional<int>>(params.attr("alternatives")).value_or(-1);

  Sampling& sampling = sequence.sampling;
  nb::object from = params.attr("sampling");
  read(from, "repetition_penalty", sampling.repetition_penalty);
  read(from, "presence_penalty", sampling.presence_penalty);
  read(from, "frequency_penalty", sampling.frequency_penalty);
  read(from, "min_new_tokens", sampling.min_new_tokens);
  read(from, "temperature", sampling.temperature);
  read(from, "top_k", sampling.top_k);
  read(from, "top_p", sampling.top_p);
  read(from, "min_p", sampling.min_p);
  read(from, "typical_p", sampling.typical_p);
  for (auto [token, bias] : nb::cast<nb::dict>(from.attr("biases")())) {
    sampling.biases.emplace_back(nb::cast<int>(token), nb::cast<float>(bias));
  }
  for (nb::handle token : nb::object(params.attr("end_tokens"))) {
    sampling.end_tokens.push_back(nb::cast<int>(token));
  }
  new (place) Sequence(std::move(sequence));
}

void replace_tail(std::vector<int>& values, int from, const std::vector<int>& tail) {
  if (from < 0 || from > std::ssize(values)) throw std::out_of_range("a chunk leaves a gap");
  values.resize(from);
  values.insert(values.end(), tail.begin(), tail.end());
}

// Writes a chunk into its sequence, too.
Chunk to_chunk(Sequence& sequence, nb::handle object) {
  Chunk chunk{};
  std::vector<int> blocks;
  read(object, "tokens", chunk.tokens);
  read(object, "start", chunk.start);
  read(object, "blocks", blocks);
  replace_tail(sequence.tokens, chunk.start, chunk.tokens);
  replace_tail(sequence.blocks, chunk.start / kBlock, blocks);
  chunk.blocks = sequence.blocks;
  chunk.adapter = sequence.adapter;
  chunk.long_rope = sequence.long_rope;
  chunk.rope_shift = sequence.rope_shift;
  chunk.outputs = nb::len(nb::object(object.attr("queries")));
  return chunk;
}

// From (sequence, length, key, query).
Query to_query(nb::handle row) {
  Query query{};
  query.sequence = &nb::cast<const Sequence&>(row[0]);
  query.length = nb::cast<int>(row[1]);
  query.key = nb::cast<std::array<uint32_t, 2>>(row[2]);
  nb::object object = row[3];
  read(object, "token", query.token);
  read(object, "biases", query.biases);
  auto allowed = nb::cast<nb::bytes>(object.attr("allowed"));
  query.allowed.resize(ceil_div(allowed.size(), sizeof(uint32_t)));
  std::copy_n(allowed.c_str(), allowed.size(), reinterpret_cast<char*>(query.allowed.data()));
  return query;
}

nb::bytes to_bytes(const std::vector<float>& values) {
  return nb::bytes(values.data(), values.size() * sizeof(float));
}

void check_rows(const Matrix& matrix, int first, int64_t count) {
  const int64_t end = first + count;
  const bool whole_panels = first % kPanel == 0 && (count % kPanel == 0 || end == matrix.outputs());
  require(first >= 0 && end <= matrix.outputs() && whole_panels,
          "these rows do not fit the matrix");
}

void fill(Matrix& matrix, Pool& pool, int first, Source rows) {
  check_rows(matrix, first, rows.shape(0));
  require(rows.shape(1) * rows.itemsize() == matrix.source_row_bytes(),
          "these rows do not fit the matrix");
  nb::gil_scoped_release released;
  matrix.fill(pool, first, rows.shape(0), rows.data());
}

void fill_from_files(Matrix& matrix, Pool& pool, int first, FileRows rows) {
  check_rows(matrix, first, rows.shape(0));
  nb::gil_scoped_release released;
  matrix.fill(pool, first, {reinterpret_cast<const FileRow*>(rows.data()), rows.shape(0)});
}

// `states` has a `StateUse` for each chunk, or none at all.
std::vector<Chunk> to_chunks(nb::sequence sequences, nb::sequence objects, nb::sequence states) {
  std::vector<Chunk> chunks;
  for (nb::handle object : objects) {
    chunks.push_back(to_chunk(nb::cast<Sequence&>(sequences[chunks.size()]), object));
    if (nb::len(states) == 0) continue;
    const auto use = nb::cast<std::array<int, 5>>(states[chunks.size() - 1]);
    chunks.back().state = {use[0], use[1], use[2], use[3], use[4]};
  }
  return chunks;
}

std::vector<Strided> to_strided(const std::vector<Input>& arrays) {
  std::vector<Strided> found;
  for (const Input& x : arrays) {
    found.push_back({x.data(),
                     {int64_t(x.shape(0)), int64_t(x.shape(1)), int64_t(x.shape(2))},
                     {x.stride(0), x.stride(1), x.stride(2)}});
  }
  return found;
}

// These two read an `ImageRows`, or None.
std::vector<ImageRow> to_image_rows(nb::handle images) {
  if (images.is_none()) return {};
  const auto table = nb::cast<ImageTable>(images.attr("table"));
  std::vector<ImageRow> rows(table.shape(0));
  std::memcpy(rows.data(), table.data(), table.nbytes());
  return rows;
}

Strided to_embeddings(nb::handle images) {
  if (images.is_none()) return {};
  const auto x = nb::cast<Output>(images.attr("embeddings"), false);
  return {x.data(), {int64_t(x.shape(0)), 1, int64_t(x.shape(1))}, {int64_t(x.shape(1)), 0, 1}};
}

void forward(Model& model, nb::sequence sequences, nb::sequence objects, nb::sequence states,
             const std::vector<Input>& looked_up, nb::handle images) {
  std::vector<Chunk> chunks = to_chunks(sequences, objects, states);
  const std::vector<ImageRow> rows = to_image_rows(images);
  const Strided embeddings = to_embeddings(images);
  nb::gil_scoped_release released;
  model.forward(std::move(chunks), to_strided(looked_up), rows, embeddings);
}

// y = x · matrixᵀ + bias, with the bias and the rows of y padded to whole panels.
void multiply(Operators& operators, const Matrix& matrix, Output x, Output y,
              std::optional<Flat<const float>> bias) {
  require(x.shape(0) == y.shape(0) && int64_t(x.shape(1)) == matrix.inputs() &&
              int64_t(y.shape(1)) == matrix.panels() * kPanel &&
              (!bias || bias->size() == y.shape(1)),
          "arrays do not fit their matrix");
  nb::gil_scoped_release released;
  operators.multiplier.run({x.data(), x.shape(1)}, x.shape(0), nullptr, matrix,
                           {bias ? bias->data() : nullptr}, {y.data(), y.shape(1)});
}

// By `offset` plus each weight. With a bias it is a layer norm, and otherwise an RMS norm.
void normalize(Operators& operators, Flat<const float> x, Flat<const float> weights,
               std::optional<Flat<const float>> bias, float offset, float epsilon, Flat<float> y) {
  require(x.ndim() > 0 && x.shape(x.ndim() - 1) == weights.size() && weights.size() > 0 &&
              (!bias || bias->size() == weights.size()) && y.size() == x.size(),
          "arrays do not fit their norm");
  Norm norm{{weights.data(), weights.data() + weights.size()}, {}, epsilon, bias.has_value()};
  for (float& weight : norm.weight) weight += offset;
  if (bias) norm.bias.assign(bias->data(), bias->data() + bias->size());
  nb::gil_scoped_release released;
  operators.normalize(norm, {x.data(), x.size()}, y.data());
}

void activate_all(Operators& operators, Activation activation, Flat<const float> x, Flat<float> y) {
  require(y.size() == x.size(), "an array does not fit its result");
  nb::gil_scoped_release released;
  operators.activate(activation, {x.data(), x.size()}, y.data());
}

float* per_token(const Operators& operators, const Output& y, int width) {
  require(y.shape(0) == operators.tokens.size() && int64_t(y.shape(1)) == width,
          "an array does not fit its result");
  return y.data();
}

void copy_rows(const Matrix& matrix, Pool& pool, const std::vector<int>& rows, Output y) {
  require(y.shape(0) == rows.size() && int64_t(y.shape(1)) == matrix.inputs(),
          "an array does not fit its rows");
  for (int row : rows) {
    if (row < 0 || row >= matrix.outputs()) throw std::out_of_range("no such row");
  }
  nb::gil_scoped_release released;
  pool.for_rows(rows.size(),
                [&](int at, int) { matrix.copy_row(rows[at], y.data() + at * y.shape(1)); });
}

// With each row's padding. NumPy 1 would not keep the stride of a view that has a single row.
Logits logits(Model& model, int first, int count, const std::vector<int>& panels) {
  Rows rows;
  {
    nb::gil_scoped_release released;
    rows = model.logits(first, count, panels);
  }
  return Logits(rows.data, {size_t(count), rows.stride});
}

// (token, logprob, rank, alternatives) for each row of logits[:, :vocabulary].
nb::list answer_rows(Pool& pool, Logits logits, int vocabulary, nb::sequence objects) {
  std::vector<Query> queries;
  for (nb::handle object : objects) queries.push_back(to_query(object));
  if (logits.shape(0) != queries.size() || vocabulary < 1 ||
      int64_t(logits.shape(1)) < round_up(vocabulary, kPanel)) {
    throw std::invalid_argument("logits need a row for each query, padded to whole panels");
  }
  std::vector<TokenOutput> outputs;
  {
    nb::gil_scoped_release released;
    outputs = answer(pool, {logits.data(), logits.shape(1)}, vocabulary, queries);
  }
  nb::list found;
  for (const TokenOutput& one : outputs) {
    found.append(nb::make_tuple(one.token, one.logprob, one.rank, one.alternatives));
  }
  return found;
}

void add_adapter(LowRanks& adapters, int number, const LowRank& factors) {
  const auto& [down, up] = factors;
  require(down->inputs() == adapters.inputs && down->outputs() == up->inputs() &&
              up->outputs() == adapters.outputs,
          "an adapter does not fit its matrix");
  adapters.by_adapter[number] = factors;
}

void bind_weights(nb::module_& m) {
  nb::class_<LowRanks>(m, "LowRanks")
      .def(nb::init<int, int>(), "inputs"_a, "outputs"_a)
      .def("add", &add_adapter, "number"_a, "factors"_a)
      .def("remove", [](LowRanks& self, int number) { self.by_adapter.erase(number); });
  nb::enum_<Format>(m, "Format")
      .value("F32", Format::kF32)
      .value("F16", Format::kF16)
      .value("BF16", Format::kBf16)
      .value("COMPACT", Format::kCompact)
      .value("INT8", Format::kInt8)
      .value("INT4", Format::kInt4)
      .value("SAVED4", Format::kSaved4);
  nb::class_<Rounding>(m, "Rounding")
      .def(nb::init<>())
      .def_rw("levels", &Rounding::levels)
      .def_rw("tries", &Rounding::tries)
      .def_rw("precise_from", &Rounding::precise_from);
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<int, int, Format, Format, Rounding>(), "outputs"_a, "inputs"_a, "format"_a,
           "source"_a, "rounding"_a)
      .def("fill_from_files", &fill_from_files, "pool"_a, "first"_a, "rows"_a)
      .def("fill", &fill, "pool"_a, "first"_a, "rows"_a)
      .def("copy_rows", &copy_rows, "pool"_a, "rows"_a, "y"_a.noconvert())
      .def_prop_ro("outputs", &Matrix::outputs)
      .def_prop_ro("exceptions", &Matrix::exceptions);
  nb::class_<Norm>(m, "Norm").def(nb::init<std::vector<float>, std::vector<float>, float, bool>(),
                                  "weight"_a, "bias"_a, "epsilon"_a, "centred"_a);
  nb::class_<Rope>(m, "Rope").def(nb::init<Numbers, Numbers, float, std::vector<unsigned>>(),
                                  "frequencies"_a, "long_frequencies"_a, "scale"_a, "parts"_a);
}

void bind_operations(nb::module_& m) {
  using Table = std::shared_ptr<Matrix>;
  nb::enum_<Activation>(m, "Activation")
      .value("NONE", Activation::kNone)
      .value("SILU", Activation::kSilu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("GELU", Activation::kGelu)
      .value("RELU", Activation::kRelu)
      .value("SIGMOID", Activation::kSigmoid)
      .value("CLAMPED_SWIGLU", Activation::kClampedSwiglu);
  nb::class_<Embed>(m, "Embed")
      .def(nb::init<Register, Table, float, bool, bool, float>(), "target"_a, "table"_a.none(),
           "scale"_a, "by_position"_a, "accumulate"_a, "image_scale"_a);
  nb::class_<Linear>(m, "Linear")
      .def(nb::init<Register, Register, Table, std::vector<float>, MaybeNorm, Activation, bool,
                    float, float, bool, std::shared_ptr<LowRanks>>(),
           "source"_a, "target"_a, "weight"_a, "bias"_a, "norm"_a.none(), "activation"_a, "gated"_a,
           "cap"_a, "scale"_a, "accumulate"_a, "adapters"_a.none());
  nb::class_<Attend>(m, "Attend")
      .def(nb::init<Register, Register, AttentionLayer>(), "source"_a, "target"_a, "layer"_a);
  nb::class_<Convolve>(m, "Convolve")
      .def(nb::init<Register, Register, Convolution>(), "source"_a, "target"_a, "layer"_a);
  nb::class_<Recur>(m, "Recur")
      .def(nb::init<Register, Register, Register, DeltaRule>(), "source"_a, "target"_a, "gates"_a,
           "layer"_a);
  nb::class_<Elementwise>(m, "Elementwise")
      .def(nb::init<Register, Register, MaybeNorm, std::optional<Register>, Activation, float,
                    bool>(),
           "source"_a, "target"_a, "norm"_a.none(), "gate"_a.none(), "activation"_a, "scale"_a,
           "accumulate"_a);
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<Register, Register, Register, std::vector<std::pair<Linear, Linear>>, int, bool,
                    bool, Numbers, Numbers, bool>(),
           "source"_a, "target"_a, "scores"_a, "experts"_a, "chosen"_a, "sigmoid"_a, "normalised"_a,
           "preferences"_a, "scales"_a, "accumulate"_a);
  nb::class_<Value>(m, "Value")
      .def(nb::init<Register, int, int>(), "whole"_a, "first"_a, "width"_a);
  nb::class_<KeepOutputs>(m, "KeepOutputs").def(nb::init<std::vector<Register>>(), "registers"_a);
}

void attach(Cache& cache, const std::vector<int>& blocks, const std::vector<int>& pages) {
  require(blocks.size() == pages.size(), "a block has no page");
  for (size_t i = 0; i < blocks.size(); ++i) {
    require(blocks[i] >= 0 && blocks[i] < cache.blocks, "no such block");
    require(pages[i] >= 0 && pages[i] < cache.window_pages, "no such page");
    cache.attach(blocks[i], pages[i]);
  }
}

void copy_block(Cache& cache, int source, int target) {
  require(std::min(source, target) >= 0 && std::max(source, target) < cache.blocks,
          "no such block");
  cache.copy(source, target);
}

void bind_layers(nb::module_& m) {
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<int, int, int, bool, int>(), "blocks"_a, "heads"_a, "head_size"_a, "exact"_a,
           "window_pages"_a = 0)
      .def("attach", &attach, "blocks"_a, "pages"_a)
      .def("copy", &copy_block, "source"_a, "target"_a);
  nb::class_<AttentionLayer>(m, "AttentionLayer")
      .def(nb::init<std::shared_ptr<Cache>, int, float, int, bool, float, Numbers, bool,
                    std::shared_ptr<Rope>, MaybeNorm, MaybeNorm, MaybeNorm>(),
           "cache"_a, "heads"_a, "scale"_a, "window"_a, "chunked"_a, "cap"_a, "sinks"_a, "stores"_a,
           "rope"_a = nb::none(), "query_norm"_a = nb::none(), "key_norm"_a = nb::none(),
           "value_norm"_a = nb::none());
  nb::class_<States>(m, "States").def("copy", &States::copy, "source"_a, "target"_a);
  nb::class_<Convolution>(m, "Convolution")
      .def(nb::init<int, int, int, Numbers, Numbers, Activation>(), "slots"_a, "snapshots"_a,
           "taps"_a, "weights"_a, "bias"_a, "activation"_a)
      .def_ro("states", &Convolution::states);
  nb::class_<DeltaRule>(m, "DeltaRule")
      .def(nb::init<int, int, int, int, int, int, bool, bool, Numbers, Numbers>(), "slots"_a,
           "snapshots"_a, "key_heads"_a, "heads"_a, "key_size"_a, "value_size"_a, "corrects"_a,
           "decays_by_key"_a, "rates"_a, "time_bias"_a)
      .def_ro("states", &DeltaRule::states);
}

void bind_operators(nb::module_& m) {
  using Inputs = const std::vector<Input>&;
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Operators>(m, "Operators")
      .def(nb::init<std::shared_ptr<Pool>, bool>(), "pool"_a, "exact"_a)
      .def("multiply", &multiply, "matrix"_a, "x"_a, "y"_a.noconvert(), "bias"_a = nb::none())
      .def("normalize", &normalize, "x"_a, "weights"_a, "bias"_a.none(), "offset"_a, "epsilon"_a,
           "y"_a.noconvert())
      .def("activate", &activate_all, "activation"_a, "x"_a, "y"_a.noconvert())
      .def(
          "begin",
          [](Operators& self, nb::sequence sequences, nb::sequence chunks, nb::sequence states,
             nb::handle images) {
            self.begin(to_chunks(sequences, chunks, states), to_image_rows(images));
          },
          "sequences"_a, "chunks"_a, "states"_a, "images"_a.none())
      .def(
          "attend",
          [](Operators& self, const AttentionLayer& layer, Inputs qkv, const Output& y) {
            const int size = y.shape(1) / std::max(1, layer.heads);
            self.attend(layer, to_strided(qkv), size, per_token(self, y, layer.heads * size));
          },
          unlocked)
      .def(
          "convolve",
          [](Operators& self, const Convolution& layer, Inputs x, const Output& y) {
            self.convolve(layer, to_strided(x).at(0), per_token(self, y, layer.channels));
          },
          unlocked)
      .def(
          "recur",
          [](Operators& self, const DeltaRule& layer, Inputs x, const Output& y) {
            self.recur(layer, to_strided(x), per_token(self, y, layer.heads * layer.value_size));
          },
          unlocked);
}

}  // namespace

void bind(nb::module_& m) {
  nb::set_leak_warnings(false);  // a model may rightly live until the interpreter exits
  m.attr("PANEL") = kPanel;
  m.attr("BLOCK") = kBlock;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("MOST_DRAFTS") = kMostDrafts;
  m.def("instruction_sets", &instruction_sets);
  m.def("answer", &answer_rows, "pool"_a, "logits"_a.noconvert(), "vocabulary"_a, "queries"_a);
  nb::class_<Pool>(m, "Pool")
      .def(nb::init<int, uintptr_t>(), "threads"_a, "openmp"_a = 0)
      .def_rw("task_counts", &Pool::task_counts);
  m.def("scratch_grown", [] { return Scratch::grown.load(); });
  nb::class_<Sequence>(m, "Sequence")
      .def("__init__", &make_sequence, "params"_a, "tokens"_a, "blocks"_a);
  bind_weights(m);
  bind_operations(m);
  bind_layers(m);
  bind_operators(m);
  nb::class_<Model>(m, "Model")
      .def(nb::init<std::shared_ptr<Pool>, bool, std::vector<Value>, std::vector<Operation>,
                    Register, Norm, std::optional<Linear>>(),
           "pool"_a, "exact"_a, "values"_a, "operations"_a, "output"_a, "norm"_a, "head"_a.none())
      .def("forward", &forward, "sequences"_a, "chunks"_a, "states"_a, "looked_up"_a,
           "images"_a.none())
      .def("hidden", [](const Model& model, int output) { return to_bytes(model.hidden(output)); })
      .def("logits", &logits, "first"_a, "count"_a, "panels"_a = std::vector<int>(),
           nb::rv_policy::reference_internal);
}

}  // namespace causeway

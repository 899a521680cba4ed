// What a Python module holds. This is compiled once for all instruction sets, so it may use no
// inline code or layout that depends on one.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "cpu.h"
#include "model.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace causeway {
namespace {

using Logits = nb::ndarray<nb::numpy, float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Source = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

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
  Chunk chunk;
  std::vector<int> blocks;
  read(object, "tokens", chunk.tokens);
  read(object, "start", chunk.start);
  read(object, "blocks", blocks);
  replace_tail(sequence.tokens, chunk.start, chunk.tokens);
  replace_tail(sequence.blocks, chunk.start / kBlock, blocks);
  chunk.blocks = sequence.blocks;
  chunk.adapter = sequence.adapter;
  chunk.long_rope = sequence.long_rope;
  chunk.outputs = nb::len(nb::object(object.attr("queries")));
  return chunk;
}

// From (sequence, length, uniform, query).
Query to_query(nb::handle row) {
  Query query{};
  query.sequence = &nb::cast<const Sequence&>(row[0]);
  query.length = nb::cast<int>(row[1]);
  query.uniform = nb::cast<double>(row[2]);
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

void fill(Matrix& matrix, Pool& pool, int first, Source rows) {
  const int64_t count = rows.shape(0), end = first + count;
  bool whole_panels = first % kPanel == 0 && (count % kPanel == 0 || end == matrix.outputs());
  if (first < 0 || end > matrix.outputs() || !whole_panels ||
      int64_t(rows.shape(1)) != matrix.inputs() ||
      int(rows.itemsize()) != matrix.source_element_bytes()) {
    throw std::invalid_argument("these rows do not fit the matrix");
  }
  nb::gil_scoped_release released;
  matrix.fill(pool, first, count, rows.data());
}

void forward(Model& model, nb::sequence sequences, nb::sequence objects) {
  std::vector<Chunk> chunks;
  for (nb::handle object : objects) {
    chunks.push_back(to_chunk(nb::cast<Sequence&>(sequences[chunks.size()]), object));
  }
  nb::gil_scoped_release released;
  model.forward(std::move(chunks));
}

// With each row's padding. NumPy 1 would not keep the stride of a view that has a single row.
Logits logits(Model& model, int first, int count) {
  Rows rows;
  {
    nb::gil_scoped_release released;
    rows = model.logits(first, count);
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

void bind_weights(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("F32", Format::kF32)
      .value("F16", Format::kF16)
      .value("BF16", Format::kBf16)
      .value("COMPACT", Format::kCompact)
      .value("INT8", Format::kInt8)
      .value("INT4", Format::kInt4);
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<int, int, Format>(), "outputs"_a, "inputs"_a, "format"_a)
      .def("fill", &fill, "pool"_a, "first"_a, "rows"_a)
      .def("row",
           [](const Matrix& matrix, int output) {
             if (output < 0 || output >= matrix.outputs()) throw std::out_of_range("no such row");
             std::vector<float> row(matrix.inputs());
             matrix.copy_row(output, row.data());
             return to_bytes(row);
           })
      .def_prop_ro("exceptions", &Matrix::exceptions);
  nb::class_<Norm>(m, "Norm").def(nb::init<std::vector<float>, std::vector<float>, float, bool>(),
                                  "weight"_a, "bias"_a, "epsilon"_a, "centred"_a);
  nb::class_<Rope>(m, "Rope").def(nb::init<std::vector<float>, std::vector<float>, float>(),
                                  "frequencies"_a, "long_frequencies"_a, "scale"_a);
}

void bind_operations(nb::module_& m) {
  using Table = std::shared_ptr<Matrix>;
  using MaybeNorm = std::optional<Norm>;
  nb::enum_<Activation>(m, "Activation")
      .value("NONE", Activation::kNone)
      .value("SILU", Activation::kSilu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("GELU", Activation::kGelu)
      .value("RELU", Activation::kRelu);
  nb::class_<Embed>(m, "Embed")
      .def(nb::init<Register, Table, float, bool, bool>(), "target"_a, "table"_a, "scale"_a,
           "by_position"_a, "accumulate"_a);
  nb::class_<Linear>(m, "Linear")
      .def(nb::init<Register, Register, Table, std::vector<float>, MaybeNorm, Activation, bool,
                    float, float, bool, std::map<int, LowRank>>(),
           "source"_a, "target"_a, "weight"_a, "bias"_a, "norm"_a.none(), "activation"_a, "gated"_a,
           "cap"_a, "scale"_a, "accumulate"_a, "adapters"_a);
  nb::class_<AttentionLayer>(m, "AttentionLayer")
      .def(nb::init<std::shared_ptr<Cache>, int, float, int, float, std::shared_ptr<Rope>,
                    MaybeNorm, MaybeNorm>(),
           "cache"_a, "heads"_a, "scale"_a, "window"_a, "cap"_a, "rope"_a.none(),
           "query_norm"_a.none(), "key_norm"_a.none());
  nb::class_<Attend>(m, "Attend")
      .def(nb::init<Register, Register, AttentionLayer>(), "source"_a, "target"_a, "layer"_a);
  nb::class_<AddNorm>(m, "AddNorm")
      .def(nb::init<Register, Register, Norm>(), "source"_a, "target"_a, "norm"_a);
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<Register, Register, Norm, Table, std::vector<std::pair<Linear, Linear>>, int,
                    bool>(),
           "source"_a, "target"_a, "norm"_a, "router"_a, "experts"_a, "chosen"_a, "normalised"_a);
  nb::class_<KeepOutputs>(m, "KeepOutputs").def(nb::init<std::vector<Register>>(), "registers"_a);
}

}  // namespace

void bind(nb::module_& m) {
  nb::set_leak_warnings(false);  // a model may rightly live until the interpreter exits
  m.attr("PANEL") = kPanel;
  m.attr("BLOCK") = kBlock;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.def("instruction_sets", &instruction_sets);
  m.def("answer", &answer_rows, "pool"_a, "logits"_a.noconvert(), "vocabulary"_a, "queries"_a);
  nb::class_<Pool>(m, "Pool")
      .def(nb::init<int>(), "threads"_a)
      .def_rw("task_counts", &Pool::task_counts);
  m.def("scratch_grown", [] { return Scratch::grown.load(); });
  nb::class_<Sequence>(m, "Sequence")
      .def("__init__", &make_sequence, "params"_a, "tokens"_a, "blocks"_a);
  bind_weights(m);
  bind_operations(m);
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<int, int, int, bool>(), "blocks"_a, "heads"_a, "head_size"_a, "exact"_a);
  nb::class_<Model>(m, "Model")
      .def(nb::init<std::shared_ptr<Pool>, bool, std::vector<int>, std::vector<Operation>, Register,
                    Norm, std::optional<Linear>>(),
           "pool"_a, "exact"_a, "widths"_a, "operations"_a, "output"_a, "norm"_a, "head"_a.none())
      .def("forward", &forward, "sequences"_a, "chunks"_a)
      .def("hidden", [](const Model& model, int output) { return to_bytes(model.hidden(output)); })
      .def("logits", &logits, "first"_a, "count"_a, nb::rv_policy::reference_internal);
}

}  // namespace causeway

// Runs kernel calls that arrive on standard input. plugin.py is the other end, and the format.
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "fake_torch.h"

namespace {

using namespace fake_torch;
using Storages = std::vector<std::shared_ptr<Bytes>>;

int64_t read_number() {
  int64_t number;
  if (std::fread(&number, sizeof number, 1, stdin) != 1) std::exit(0);
  return number;
}

template <class Container>
Container read_sequence() {
  Container items(read_number(), 0);
  if (std::fread(items.data(), sizeof items[0], items.size(), stdin) != items.size()) std::exit(1);
  return items;
}

void write_number(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

template <class Item>
void write_sequence(const Item* items, int64_t count) {
  write_number(count);
  std::fwrite(items, sizeof(Item), count, stdout);
}

void write_text(const std::string& text) { write_sequence(text.data(), text.size()); }

uint64_t read_value(const Storages& storages) {
  const int64_t kind = read_number();
  if (kind == 'T') {
    return reinterpret_cast<uint64_t>(new Tensor{
        storages.at(read_number()), dtype_named(read_sequence<std::string>()), read_number(),
        read_sequence<std::vector<int64_t>>(), read_sequence<std::vector<int64_t>>()});
  }
  if (kind != 'L') return read_number();
  auto* list = new List(read_number());
  for (uint64_t& item : *list) item = read_value(storages);
  return reinterpret_cast<uint64_t>(list);
}

void write_tensor(const Tensor& tensor) {
  const Dtype& dtype = dtypes()[tensor.dtype];
  write_text(dtype.name);
  write_sequence(tensor.sizes.data(), tensor.sizes.size());
  write_sequence(tensor.strides.data(), tensor.strides.size());
  write_sequence(tensor.data(), tensor.count() * dtype.bytes);
}

void serve_call() {
  const auto name = read_sequence<std::string>(), results = read_sequence<std::string>();
  Storages storages(read_number());
  for (auto& storage : storages) storage = std::make_shared<Bytes>(read_sequence<Bytes>());
  const auto written = read_sequence<std::vector<int64_t>>();
  const int64_t arguments = read_number();
  std::vector<uint64_t> stack(arguments + results.size());
  for (int64_t at = 0; at < arguments; ++at) stack[at] = read_value(storages);
  try {
    kernels().at(name)(stack.data(), arguments, results.size());
  } catch (const std::exception& error) {
    return write_text(error.what());
  }
  write_text("");
  for (const int64_t at : written) write_sequence(storages[at]->data(), storages[at]->size());
  for (size_t at = 0; at < results.size(); ++at) {
    if (results[at] == 'T') {
      write_tensor(*std::unique_ptr<Tensor>(reinterpret_cast<Tensor*>(stack[at])));
    } else {
      write_number(stack[at] & 0xff);
    }
  }
}

}  // namespace

int main() {
  for (;; std::fflush(stdout)) serve_call();
}

// Kernels run on torch's own pool, so they obey torch.set_num_threads.
#include "runtime/threads.h"

#include <torch/csrc/stable/ops.h>

namespace tlo {

int64_t thread_count() { return torch::stable::get_num_threads(); }

void run_on_pool(int64_t count, int64_t grain, FunctionRef<void(int64_t, int64_t)> body) {
  torch::stable::parallel_for(0, count, grain, body);
}

}  // namespace tlo

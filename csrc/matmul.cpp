// Choosing the kind of input that a product uses, and the product with bf16 inputs.
#include "product.h"

namespace causeway {

extern CAUSEWAY_PRODUCT(float);
extern CAUSEWAY_PRODUCT(InputGroup);

void Multiplier::run(Rows x, int rows, const Norm* norm, const Matrix& matrix, const Finish& finish,
                     Rows y) {
  if (rows == 0) return;
  if (matrix.is_quantized()) return run_as<InputGroup>(x, rows, norm, matrix, finish, y);
  if constexpr (kHasBf16Dot) {
    if (matrix.is_paired() && !exact_) return run_as<Bf16>(x, rows, norm, matrix, finish, y);
  }
  run_as<float>(x, rows, norm, matrix, finish, y);
}

}  // namespace causeway

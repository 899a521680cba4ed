// The product with quantised weights, and inputs rounded to 8 bits.
#include "product.h"

namespace causeway {

CAUSEWAY_PRODUCT(InputGroup);

}  // namespace causeway

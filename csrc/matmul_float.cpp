// The product with float inputs.
#include "product.h"

namespace causeway {

CAUSEWAY_PRODUCT(float);

}  // namespace causeway

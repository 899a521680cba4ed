// The entry point of one instruction set's Python module.
#include <nanobind/nanobind.h>

namespace causeway {
void bind(nanobind::module_& m);
}

#define CAUSEWAY_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

CAUSEWAY_DEFINE_MODULE(CAUSEWAY_MODULE, m) { causeway::bind(m); }

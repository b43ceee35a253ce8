// Vector comparisons. Each sets a bit for each lane in a scalar pair; lanes that EXEC disables give 0.
#include <functional>

#include "lanewise.h"

namespace {

template <class T, class Test>
void add_test(Opcodes& t, const std::string& name) {
  lanewise(t, "v_cmp_" + name, [](T a, T b) -> bool { return Test{}(a, b); });
}

template <class T>
void add_integer_tests(Opcodes& t, const std::string& type) {
  add_test<T, std::equal_to<>>(t, "eq_" + type);
  add_test<T, std::not_equal_to<>>(t, "ne_" + type);
  add_test<T, std::less<>>(t, "lt_" + type);
  add_test<T, std::less_equal<>>(t, "le_" + type);
  add_test<T, std::greater<>>(t, "gt_" + type);
  add_test<T, std::greater_equal<>>(t, "ge_" + type);
}

// A test is false if either value is NaN, and its negation is then true.
template <class T, class Test>
void add_float_test(Opcodes& t, const std::string& name, const std::string& negation, Test) {
  add_test<T, Test>(t, name);
  lanewise(t, "v_cmp_" + negation, [](T a, T b) -> bool { return !Test{}(a, b); });
}

template <class T>
void add_float_tests(Opcodes& t, const std::string& type) {
  add_float_test<T>(t, "eq_" + type, "neq_" + type, std::equal_to());
  add_float_test<T>(t, "lt_" + type, "nlt_" + type, std::less());
  add_float_test<T>(t, "le_" + type, "nle_" + type, std::less_equal());
  add_float_test<T>(t, "gt_" + type, "ngt_" + type, std::greater());
  add_float_test<T>(t, "ge_" + type, "nge_" + type, std::greater_equal());
  add_float_test<T>(t, "lg_" + type, "nlg_" + type, [](T a, T b) { return (a < b) | (a > b); });
  add_float_test<T>(t, "o_" + type, "u_" + type, [](T a, T b) { return (a == a) & (b == b); });
}

// 0 is a signalling NaN and 1 a quiet one. From 2 to 9 the classes run from -infinity to +infinity.
int class_of(f32 x) {
  if (x != x) return bits_of(x) >> 22 & 1;
  const int size = x == 0 ? 0 : exponent_of(x) == 0 ? 1 : exponent_of(x) < 255 ? 2 : 3;
  return std::signbit(x) ? 5 - size : 6 + size;
}

}  // namespace

void add_compare(Opcodes& t) {
  add_integer_tests<u16>(t, "u16");
  add_integer_tests<i16>(t, "i16");
  add_integer_tests<u32>(t, "u32");
  add_integer_tests<i32>(t, "i32");
  add_integer_tests<u64>(t, "u64");
  add_integer_tests<i64>(t, "i64");
  add_float_tests<f16>(t, "f16");
  add_float_tests<f32>(t, "f32");
  add_float_tests<f64>(t, "f64");
  lanewise(t, "v_cmp_class_f32", [](f32 x, u32 classes) -> bool { return classes >> class_of(x) & 1; });
}

// The traits that device code commonly uses. NVIDIA's own are in a wheel that torch does not bring.
#pragma once

namespace std {
template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
template <class A, class B> struct is_same { static constexpr bool value = is_same_v<A, B>; };
template <class T> constexpr bool is_pointer_v = false;
template <class T> constexpr bool is_pointer_v<T*> = true;
template <class T> constexpr bool is_pointer_v<T* const> = true;
template <class T> struct remove_const { using type = T; };
template <class T> struct remove_const<const T> { using type = T; };
template <class T> using remove_const_t = typename remove_const<T>::type;
template <bool IF, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool IF, class A, class B> using conditional_t = typename conditional<IF, A, B>::type;
template <bool IF, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool IF, class T = void> using enable_if_t = typename enable_if<IF, T>::type;
}

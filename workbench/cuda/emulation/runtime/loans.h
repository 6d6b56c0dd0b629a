// The arrays that host code lends to a launch. They lie in a file that the workbench maps too.
// It copies only part of a large array there, and is asked for more when a thread goes beyond.
#pragma once

namespace wb {

constexpr size LOANS = 192, FILE_SLOT_BITS = 32;
constexpr u64 QUESTION = ~0ull;
// Odd bits in the low half of an address, so that a pair of small integers is not taken for one.
constexpr size LOAN_OFFSET = 0xB7A00000;

struct Terms {
    u64 bytes, element;
    u64 low, high;    // the part that has been copied
    u64 is_not_bytes;  // Its numbers are wider than the kernel's char, which is right only if cast.
};

struct Loan : Region {
    Terms terms;
    size mapped;
};

inline Loan loans[LOANS];
inline size loans_used;

inline void receive_terms(size number) {
    Loan& loan = loans[number];
    transfer(false, &loan.terms, sizeof loan.terms);
    if (number >= loans_used) loans_used = number + 1;
    if (loan.bytes != loan.terms.bytes || loan.element != loan.terms.element) drop_visits(loan);
    loan.kind = Region::KEPT, loan.bytes = loan.terms.bytes, loan.element = loan.terms.element;
    if (!loan.begin) snprintf(loan.name, sizeof loan.name, "#%zu", number);
    loan.begin = middle_of(SLOTS + number) + LOAN_OFFSET;
    if (loan.bytes > loan.mapped)
        map(loan.mapped = loan.bytes, loan.begin, card_file, (number + 1) << FILE_SLOT_BITS);
}

// Replaces the last launch's loans.
inline void receive_loans() {
    for (size number = 0; number < loans_used; ++number) loans[number].terms = {};
    for (u64 count = next(); count; --count) receive_terms(next());
}

// The array may be one that the kernel reached through a pointer which it stored earlier.
inline void ask_for(size number, const char* at, size bytes) {
    u64 question[] = {QUESTION, 0, size(at), bytes};
    transfer(true, question, sizeof question);
    receive_terms(number);
}

}  // namespace wb

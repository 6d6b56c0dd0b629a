// Short rows on a GPU, with coalesced loads. backend_gpu.cuh includes this in its namespace.
//
// Threads that each read their own row would read memory that lies a row apart. So a warp copies
// its tile to shared memory in the order in which it lies, and each thread takes its rows from there.
#pragma once

constexpr int WARPS = WB_BLOCK / WARP;

// Orders the warp's writes to shared memory and its reads.
WB_INLINE void await_staging() { __syncwarp(); }

// What one instruction loads or stores.
template <class Word, int BYTES>
struct alignas(BYTES) Piece { Word word[BYTES / sizeof(Word)]; };
typedef Piece<u32, 16> Chunk;

// The greatest common divisor of `bytes` and `power`, which is a power of two.
WB_INLINE constexpr int common_power(int bytes, int power) { return (bytes | power) & -(bytes | power); }

// A row in registers. It was read in the widest pieces that its length allows.
template <class T, int K, bool PACKED = sizeof(T) == 1 && K % 4 == 0>
struct Row {
    static constexpr int PIECE = common_power(K * sizeof(T), sizeof(Chunk)), EACH = PIECE / sizeof(T);
    Piece<T, PIECE> pieces[K / EACH];
    WB_INLINE T operator[](int k) const { return pieces[k / EACH].word[k % EACH]; }
};

// Bytes come four to a word, or the compiler would read them apart.
template <class T, int K>
struct Row<T, K, true> {
    Row<u32, K / 4> words;
    WB_INLINE T operator[](int k) const { return T(words[k / 4] >> k % 4 * 8); }
};

// The shared memory belongs to the type, so a kernel's rows must differ in type or in width.
template <class T, int K>
struct RowTile {
    static constexpr u32 BYTES = K * sizeof(T), CHUNKS = WB_STAGED_ITEMS * BYTES / sizeof(Chunk);
    // In chunks. It is rounded up, so that every thread copies as many.
    static constexpr u32 ROOM = (CHUNKS + WARP - 1) / WARP * WARP;
    // Rows of an odd number of pieces begin in different banks. Others would begin in the same one
    // again after this many chunks, so there one chunk is left out.
    static constexpr u32 PERIOD = BYTES % 32 ? ROOM : 8 * BYTES / common_power(BYTES, 128);
    // The elements that a thread copies at a time, in a tile that is ragged or not aligned.
    static constexpr int BATCH = 8;

    char* staged;

    WB_INLINE RowTile(const T* rows, Index first, int size) {
        __shared__ Chunk memory[WARPS][ROOM + (ROOM - 1) / PERIOD];
        staged = reinterpret_cast<char*>(memory[threadIdx.x / WARP]);
        // A tile's length is a multiple of a chunk's, so all are aligned if the first is.
        if (size == WB_STAGED_ITEMS && u64(rows) % sizeof(Chunk) == 0) {
            copy<ROOM / WARP>(reinterpret_cast<const Chunk*>(rows + first * K), 0, CHUNKS);
        } else {
            _Pragma("unroll 1")
            for (u32 done = 0; done < size * K; done += BATCH * WARP)
                copy<BATCH>(rows + first * K, done, size * K);
        }
    }

    WB_INLINE Row<T, K> operator[](int j) const { return at<Row<T, K>>(j * BYTES); }

private:
    template <class Part>
    WB_INLINE Part& at(u32 byte) const {
        const u32 left_out = PERIOD < ROOM ? byte / (PERIOD * sizeof(Chunk)) : 0;
        return *reinterpret_cast<Part*>(staged + byte + left_out * sizeof(Chunk));
    }

    // Copies N parts for each thread, of those from `begin` to `end`. All loads begin before a store
    // waits for one. With a condition on each they would not, so a surplus one reads the last part.
    template <int N, class Part>
    WB_INLINE void copy(const Part* from, u32 begin, u32 end) const {
        const u32 own = begin + place_in_warp();
        Part held[N];
        WB_UNROLL
        for (int n = 0; n < N; ++n) held[n] = from[min(own + n * WARP, end - 1)];
        WB_UNROLL
        for (int n = 0; n < N; ++n)
            if (const u32 byte = (own + n * WARP) * sizeof(Part); byte < ROOM * sizeof(Chunk))
                at<Part>(byte) = held[n];
    }
};

#if WB_STAGED_ITEMS == 128
// Philox makes four words at a time. So each thread makes one block, for four neighbouring items.
template <>
struct DrawTile<1> {
    Generator generator;
    const u32* words;

    WB_INLINE DrawTile(Generator generator, Index first, int) : generator(generator) {
        __shared__ Chunk memory[WARPS][WARP];
        Chunk* own = memory[threadIdx.x / WARP];
        u64 block[4];
        generator.block(u64(first) / 4 + place_in_warp(), block);
        own[place_in_warp()] = {{u32(block[0]), u32(block[1]), u32(block[2]), u32(block[3])}};
        words = reinterpret_cast<const u32*>(own);
    }

    WB_INLINE Draws<1> operator[](int j) const { return {{words[j]}, generator}; }
};
#endif

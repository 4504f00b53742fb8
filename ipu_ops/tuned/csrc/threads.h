// Runs numbered tasks on the calling thread and on XLA's thread pool.
#pragma once

#include <atomic>
#include <cfenv>
#include <functional>
#include <memory>
#include <new>
#include <thread>

#include "plan.h"
#include "xla/ffi/api/c_api.h"

namespace ipu {

// Memory that a thread keeps from one call to the next, so that it stays mapped and cached.
template <class T>
class Scratch {
 public:
  // Returns room for `count` items. What was there is lost if it has to grow.
  T* reserve(Index count) {
#if defined(__SANITIZE_ADDRESS__)
    if (count != size_) size_ = -1;  // Spare room would hide an overrun.
#endif
    if (count > size_) {
      items_.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
      size_ = count;
    }
    return items_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* items) const { ::operator delete(items, kAlignment); }
  };

  std::unique_ptr<T, Free> items_;
  Index size_ = -1;
};

// The tasks of one parallel loop. Each thread starts on a consecutive share, which tends to be the
// data that it wrote in the previous call, and then helps with the others'.
class Job {
  struct alignas(64) Share {
    std::atomic<Index> next;
    Index end;
  };

 public:
  // One thread's turn at the job.
  class Tasks {
   public:
    Index current() const { return current_; }

    // Whether the task after the current one is likely to be this thread's too.
    bool has_next() const { return current_ + 1 < share().end; }

    bool advance() {
      for (; tried_ < job_.threads_; ++tried_) {
        if ((current_ = share().next.fetch_add(1, std::memory_order_relaxed)) < share().end) {
          return ++taken_;
        }
      }
      return false;
    }

   private:
    friend Job;
    Tasks(Job& job, Index seat) : job_(job), seat_(seat) {}
    Share& share() const { return job_.shares_[(seat_ + tried_) % job_.threads_]; }

    Job& job_;
    Index seat_, tried_ = 0, taken_ = 0, current_ = 0;
  };

  // It runs `current()`, and goes on while `advance()`.
  using Worker = std::function<void(Tasks&)>;

  Job(Index count, Index threads, const Worker& worker)
      : worker_(worker), threads_(threads), shares_(new Share[threads]), left_(count) {
    for (Index seat = 0; seat < threads; ++seat) {
      shares_[seat].next = count * seat / threads;
      shares_[seat].end = count * (seat + 1) / threads;
    }
    std::fegetenv(&arithmetic_);
  }

  // For a thread of the pool. It may arrive after the call has returned, and then finds no task.
  void help() {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&arithmetic_);  // All threads must treat subnormal numbers alike.
    work(++seats_);
    std::fesetenv(&own);
  }

  // For the caller. It waits only for tasks that have started, so a busy pool cannot block it.
  void finish() {
    work(0);
    for (int spins = 0; left_.load(std::memory_order_acquire); ++spins) {
      if (spins > kSpins) std::this_thread::yield();
    }
    if (is_out_of_memory_) throw std::bad_alloc();
  }

 private:
  static constexpr int kSpins = 100'000;

  void work(Index seat) {
    Tasks tasks(*this, seat);
    if (!tasks.advance()) return;
    try {
      worker_(tasks);
    } catch (const std::bad_alloc&) {
      is_out_of_memory_ = true;
      while (tasks.advance()) continue;
    }
    left_.fetch_sub(tasks.taken_, std::memory_order_release);
  }

  const Worker& worker_;
  Index threads_;
  std::unique_ptr<Share[]> shares_;
  std::fenv_t arithmetic_;
  std::atomic<Index> seats_{0}, left_;
  std::atomic<bool> is_out_of_memory_{false};
};

class Team {
 public:
  Team(const XLA_FFI_CallFrame& frame, Index threads) : frame_(frame), threads_(threads) {}

  Index size() const { return threads_; }

  // Returns when `count` tasks have run. Which thread runs a task must not affect its result.
  void run(Index count, const Job::Worker& worker) const {
    const Index threads = std::min(count, threads_);
    const auto job = std::make_shared<Job>(count, threads, worker);
    for (Index seat = 1; seat < threads && invite(job); ++seat) continue;
    job->finish();
  }

 private:
  using Invitation = std::unique_ptr<std::shared_ptr<Job>>;

  static void accept(void* data) {
    const Invitation invitation(static_cast<Invitation::pointer>(data));
    (*invitation)->help();
  }

  // Returns false if XLA runs the program without a pool.
  bool invite(const std::shared_ptr<Job>& job) const {
    Invitation invitation(new std::shared_ptr<Job>(job));
    XLA_FFI_ThreadPool_Schedule_Args task{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                          frame_.ctx, accept, invitation.get()};
    if (XLA_FFI_Error* error = frame_.api->XLA_FFI_ThreadPool_Schedule(&task)) {
      XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
      frame_.api->XLA_FFI_Error_Destroy(&args);
      return false;
    }
    return invitation.release();
  }

  const XLA_FFI_CallFrame& frame_;
  Index threads_;
};

}  // namespace ipu

#ifndef LORAPLEX_SERVER_TEXT_JINJA_SEQUENCE_FILTERS_H_
#define LORAPLEX_SERVER_TEXT_JINJA_SEQUENCE_FILTERS_H_

#include "server/text/jinja/call.h"

// The filters that take a sequence or a dict apart. Each behaves as Jinja's filter of the same
// name.
namespace loraplex::jinja {

Value FirstFilter(const Value& input, const Call& call);
Value LastFilter(const Value& input, const Call& call);
Value ListFilter(const Value& input, const Call& call);
Value ItemsFilter(const Value& input, const Call& call);
Value ReverseFilter(const Value& input, const Call& call);
Value JoinFilter(const Value& input, const Call& call);
Value MapFilter(const Value& input, const Call& call);
// SelectFilter() also implements reject, selectattr and rejectattr.
Value SelectFilter(const Value& input, const Call& call);
Value UniqueFilter(const Value& input, const Call& call);
Value SortFilter(const Value& input, const Call& call);
Value DictSortFilter(const Value& input, const Call& call);

}  // namespace loraplex::jinja

#endif  // LORAPLEX_SERVER_TEXT_JINJA_SEQUENCE_FILTERS_H_

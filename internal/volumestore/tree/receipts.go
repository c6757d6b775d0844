package tree

// keptReceipts is how many later changes a request can be repeated after, and still be known.
const keptReceipts = 4096

// Digest identifies one request of one client. The zero Digest identifies none.
type Digest [16]byte

// receipt is stored with the change that a request has made. A client whose answer was lost asks again,
// perhaps of the next process, and must not be told that its own new file exists already.
type receipt struct {
	Request Digest
	Number  uint64
}

func (t *txn) findReceipt(request Digest) (number uint64, found bool, err error) {
	if request == (Digest{}) {
		return 0, false, nil
	}
	if t.v.receipts == nil {
		all := map[Digest]uint64{}
		err = t.Bucket(receiptsTable).ForEach(func(k, value []byte) error {
			var r receipt
			_, err := decode(k, value, &r)
			all[r.Request] = r.Number
			return err
		})
		if err != nil {
			return 0, false, err
		}
		t.v.receipts = all
	}
	number, found = t.v.receipts[request]
	return number, found, nil
}

func (t *txn) addReceipt(request Digest, number uint64) error {
	if request == (Digest{}) {
		return nil
	}
	table, slot := t.Bucket(receiptsTable), key(t.header.Receipts%keptReceipts)
	t.header.Receipts++
	var oldest receipt
	_, _ = decode(slot, table.Get(slot), &oldest) // a free slot leaves it zero
	t.afterwards = append(t.afterwards, func() {
		delete(t.v.receipts, oldest.Request)
		t.v.receipts[request] = number
	})
	return store(table, slot, receipt{request, number}, "")
}

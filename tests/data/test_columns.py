"""Tables that could be read in two ways."""

import numpy as np
import pytest
from PIL import Image

from cdkernels import InputError
from cdkernels.data import read_domain
from cdkernels.data.loading.decoding import Framing
from cdkernels.data.named import named_images


@pytest.fixture
def table(tmp_path):
    Image.new("RGB", (40, 40)).save(tmp_path / "a.png")

    def write(header, *rows):
        (tmp_path / "t.csv").write_text(
            "\n".join([f"path,{header}", *(f"a.png,{r}" for r in rows)])
        )
        return tmp_path / "t.csv"

    return write


def test_other_names_of_a_tables_columns(table):
    file = table(
        "id,Usage,bb_left,bb_top,bb_width,bb_height", "a,Training,1,2,9,8", "b,probe,0,0,5,5"
    )
    splits = read_domain(file).splits
    assert (splits["train"].boxes.tolist(), len(splits["query"])) == ([[1, 2, 10, 10]], 1)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("bbox_left,bbox_top,bbox_width,bbox_height", "1,2,9,8"),
        ("face_x,face_y,face_width,face_height", "1,2,9,8"),
        ("min_x,min_y,max_x,max_y", "1,2,10,10"),
        ("left,top,right,bottom,bbox", "1,2,10,10,3 3 4 4"),
        ("bbox,x,y,width,height", "1 2 9 8,14.4,20.1,40,40"),
        ("bbox_x1,bbox_y1,bbox_x2,bbox_y2", "1,2,10,10"),
        ("bbox_xmin,bbox_xmax,bbox_ymin,bbox_ymax", "1,10,2,10"),
        ("xtl,ytl,xbr,ybr", "1,2,10,10"),
        ("startX,startY,endX,endY", "1,2,10,10"),
        ("x_min,y_min,w,h", "1,2,9,8"),
        ("crop_x,crop_y,crop_width,crop_height", "1,2,9,8"),
        ("width,height,xmin,ymin,xmax,ymax", "40,40,1,2,10,10"),
    ],
)
def test_a_box_whose_columns_name_its_sides_is_read(header, cells, table):
    assert read_domain(table(header, cells)).splits["train"].boxes.tolist() == [[1, 2, 10, 10]]


@pytest.mark.parametrize(
    "lines",
    [
        ("id,x0,y0", "a,1,2", "b,9,9"),
        ("id,box", "a,1 2 9 9"),
        ("x_center,y_center,w,h", ".5,.5,.1,.1"),
        ("x_center,y_center,w_norm,h_norm", ".5,.5,.1,.1"),
        ("center_x,center_y,width,height", "5,5,4,4"),
        ("bbox_xc,bbox_yc,bbox_w,bbox_h", "5,5,4,4"),
        ("bbox_xmin,bbox_ymin,width,height", "5,5,4,4"),
        ("x,y,width,height,original_width,original_height", "10,10,30,30,40,40"),
    ],
)
def test_boxes_of_an_unknown_form_are_refused(lines, table):
    with pytest.raises(InputError, match="seem to have boxes"):
        read_domain(table(*lines))


@pytest.mark.parametrize("name", ["mode", "original_split"])
def test_a_column_of_split_words_gives_the_splits_under_any_name(name, table):
    assert set(read_domain(table(f"{name},status", "train,valid", "test,valid")).splits) == {
        "train",
        "test",
    }


@pytest.mark.parametrize(
    "lines",
    [
        ("id,status", "a,valid", "a,invalid", "b,valid"),
        ("id,set", "a,1", "a,2", "b,1"),
        ("id,name", "1,ann", "2,bob"),
        ("id", "Nan", "Na", "None"),
        ("label,video_id", "a,1", "a,1", "a,2", "b,3"),
        ("label,encounter_id", "a,1", "a,1", "a,2", "a,2"),
        ("subset,folder", "train,train", "query,test", "gallery,test"),
        ("subset,val,xmp_date", "day,0.25,2020 01 02 10"),
        ("subset,val", "day,0.25", "night,0.5"),
        ("box,bounding_box", "B3,"),
        ("bbox", "NA", "1 1 9 9"),
        ("label,rater_id", "a,1", "a,2", "b,1", "b,2", "b,2"),
        ("class,row_id", "a,1", "a,2", "b,3"),
    ],
)
def test_other_columns_cast_no_doubt(lines, table):
    assert read_domain(table(*lines)).doubt is None


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("label,emotion", ("happy", "sad")),
        ("class_id,class_name", ("happy", "sad")),
        ("label,class", ("happy", "sad")),
        ("person_id,person_name", None),
    ],
)
def test_classes_go_by_their_names_where_a_table_also_has_their_codes(header, names, table):
    domain = read_domain(table(header, "0,sad", "1,happy", "1,happy"))
    assert (domain.id_names, domain.doubt) == (names, None)


def test_a_whole_number_is_one_id_with_or_without_a_decimal_point(table):
    assert read_domain(table("id", "7", "7.0", "ann", "-1.0")).ids.tolist() == [0, 0, 1, -1]


@pytest.mark.parametrize(
    ("lines", "doubt"),
    [
        (("track_id,class", "1,car", "2,car"), "either trackid or class"),
        (("track_id,label", "1,person", "2,person"), "either trackid or label (such as person)"),
        (("object_id,label", "1,0", "2,0"), "either objectid or label"),
        (("whale_id,class", "1,fin", "1,fin", "2,fin"), "either whaleid or class"),
        (("name,label", "rex,dog", "rex,dog", "bo,dog"), "either name or label"),
        (("id,track_id", "1,1", "2,1", "3,2"), "either trackid or id"),
        (("id", "a", ""), "is blank"),
        (("id", "a", "NA"), "line 3: id is NA"),
        (("id", "a", "#N/A"), "line 3: id is #N/A"),
        (("id", "9.85112E+14", "9.85112E+14"), "has rounded the id"),
        (("set", "train", "dev"), "the column set seems"),
        (("subset", "test", ""), "the column subset seems"),
        (("partition", "0", "2"), "the column partition seems"),
        (("is_valid", "False", "True"), "the column isvalid seems"),
        (("valid", "False", "True"), "the column valid seems"),
        (("camel_id,label", "1,calf", "1,calf", "2,calf"), "either camelid or label"),
        (("id,whale_name", "1,ada", "2,ada", "3,bo"), "either whalename or id"),
        (("is_training_image", "0", "1"), "the column istrainingimage seems"),
        (("closed,open", "train,train", "test,train", "test,test"), "closed and open disagree"),
        (("camera", "a", ""), "line 3: camera is blank"),
    ],
)
def test_a_table_with_doubtful_ids_still_gives_its_images(lines, doubt, table):
    assert doubt in read_domain(table(*lines)).doubt
    assert len(named_images(table(*lines)).names) == len(lines) - 1


def test_a_label_beside_tracks_is_the_identity_if_they_agree_or_it_has_many_values(table):
    assert read_domain(table("track_id,label", "1,ann", "1,ann", "2,bob")).doubt is None
    assert (
        read_domain(table("track_id,label", *(f"{k},{k // 2}" for k in range(200)))).doubt is None
    )


def test_a_moved_box_changes_an_images_digest(table):
    first, second = (named_images(table("bbox", box)).digests() for box in ("0 0 9 9", "5 0 9 9"))
    assert first != second


def test_landmarks_as_fractions_of_the_image_are_refused(table):
    with pytest.raises(InputError, match="landmarks in pixels"):
        read_domain(table("x1,y1,x2,y2,x3,y3,x4,y4,x5,y5", ".3,.3,.7,.3,.5,.5,.3,.7,.7,.7"))


@pytest.mark.parametrize("box", ["0.2,0.15,1,1", "41,41,90,90"])
def test_a_faces_box_must_hold_some_of_its_picture(box, table):
    images = read_domain(table("left,top,right,bottom", box)).splits["train"]
    with pytest.raises(InputError, match="next to none"):
        Framing(32, 32, margins=1).decode(images, 0)


@pytest.mark.parametrize(
    ("name", "order", "first"),
    [("mine", "", "angry"), ("mine", "agra:", "surprise"), ("fer2013", "agra:", "angry")],
)
def test_a_table_of_pixels_takes_a_named_order_and_any_split_column(name, order, first, tmp_path):
    rows = (f"0,{' '.join('0' * 48**2)},{split}" for split in ("Training", "PublicTest"))
    (file := tmp_path / f"{name}.csv").write_text("\n".join(["emotion,pixels,split", *rows]))
    domain = read_domain(f"{order}{file}")
    assert (domain.id_names[0], list(domain.splits)) == (first, ["train", "test"])


def test_an_archives_arrays_may_have_other_usual_names(tmp_path):
    arrays = {
        "valid_images": np.zeros((2, 4, 4), np.uint8),
        "valid_cameras": ["Süd".encode(), b"Nord"],
    }
    np.savez(tmp_path / "a.npz", **arrays)
    assert read_domain(tmp_path / "a.npz").splits["test"].cameras.tolist() == [1, 0]
    for ids in (["a", ""], [1, np.inf]):
        np.savez(tmp_path / "a.npz", **arrays, val_pids=ids)
        with pytest.raises(InputError, match="integers or strings"):
            read_domain(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("header", "rows", "cause"),
    [
        ("id,camera", ["a,1", "a,01"], "only by leading zeros"),
        ("id,target", ["0,a", "1,a", "2,b"], "either target or id"),
        ("class,employee", [f"person,{k}" for k in range(5)], "every row has the class person"),
        ("x,y,w,h,face_x,face_y,face_w,face_h", ["0,0,32,32,1,2,9,8"], "boxes of another form"),
        ("rect", ["1 2 9 8"], "boxes of another form"),
    ],
)
def test_columns_that_leave_a_doubt_are_refused(table, header, rows, cause):
    with pytest.raises(InputError, match=cause):
        read_domain(table(header, *rows)).check_labels()


def test_a_garment_is_no_box(table):
    assert read_domain(table("id,top", "a,red")).split("train").boxes is None


@pytest.mark.parametrize(("name", "is_named"), [("train.csv", True), ("fer2013plus.csv", False)])
def test_ferplus_does_not_get_fer2013s_order(tmp_path, name, is_named):
    (tmp_path / name).write_text(f"emotion,pixels\n3,{'0 ' * 48 * 48}")
    assert bool(read_domain(tmp_path / name).id_names) == is_named


@pytest.mark.parametrize(
    ("header", "row", "reason"),
    [
        ("id,breed", lambda k: f"{k},{'pug' if k % 2 else 'collie'}", "either breed or id"),
        ("id,dataset", lambda k: f"{k % 3},{'north' if k % 2 else 'south'}", "several data sets"),
        (
            "id,holdout",
            lambda k: f"{k % 3},{'WAHR' if k % 2 else 'FALSCH'}",
            "tell training images",
        ),
        ("id,dataset", lambda k: f"{k % 4},{'north' if k % 2 else 'south'}", None),
    ],
)
def test_an_unused_column_may_change_what_the_ids_mean(header, row, reason, table):
    doubt = read_domain(table(header, *map(row, range(12)))).doubt
    assert reason in doubt if reason else doubt is None

import numpy as np
import pytest

from ablations.data.files.tables import read_band_table, read_names, read_wavelengths
from ablations.errors import InputError

CENTRES, WIDTHS = [400.02, 1003.5, 995.0], [9.5, 10.0, 12.25]
BAND_TABLES = [
    "center_nm,fwhm_nm\n400.02,9.5\n1003.5,10\n995,12.25\n",
    "400.02,9.5\n1003.5,10\n995,12.25",
    "FWHM,Band,Centre wavelength\n9.5,B1,400.02\n10,B2,1003.5\n12.25,B8A,995\n",
    "0 0.40002 0.0095\n1 1.0035 0.01\n2 0.995 0.01225\n",
    "Band No.  Wavelength (um)  FWHM (um)\n1  0.40002  0.0095\n2  1.0035  0.01\n3  0.995  0.01225\n",
    "Wavelength (µm)  FWHM (nm)\n0.40002  9.5\n1.0035  10\n0.995  12.25\n",
    "sep=;\n2024 run;;\n;;\nBand;Centre;FWHM\n1;400,02;9,5\n2;1.003,5;10\n3;995;12,25\n;;\n",
    '"band","wl","fwhm",note\n"1","400.02","9.5","a,b"\n"2","1,003.5","10"\n"3","995","12.25"\n',
    ",0,1\n0,400.02,9.5\n1,1003.5,10\n2,995,12.25\n",
    "ENVI\nwavelength units = nm\nfwhm = {9.5, 10, 12.25}\nwavelength = {\n400.02, 1003.5,\n995}\n",
]
LISTS = [
    "400.02\n1003.5\n995\n",
    "# from the calibration\nWavelength (nm)\n\n400.02 nm\n 1003.5nm\n995 nm\n\n",
    "4.0002e-01\n1.0035e+00\n9.95e-01\n",
    "400.02, 1003.5, 995",
    "400.02 1003.5 995\n",
    "wavelength\t400.02\t1003.5\t995\n",
    "b1,b2,b3\n400.02,1003.5,995\n",
    "[400.02, 1003.5,\n 995]\n",
    "0\n400.02\n1003.5\n995\n",
    "1,400.02\n2,1003.5\n5,995\n",
    "wavelength\n400,02\n1003,5\n995\n",
    "400,02\n1003,5\n995\n",
]


@pytest.fixture(params=[("utf-8", "\n"), ("utf-8-sig", "\r\n")], ids=["unix", "windows"])
def saved(request, tmp_path):
    def save(text, name="données 1.CSV"):
        encoding, newline = request.param
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
        return tmp_path / name

    return save


@pytest.mark.parametrize("text", LISTS + BAND_TABLES)
def test_wavelengths_as_people_save_them(saved, text):
    assert read_wavelengths(saved(text)).tolist() == CENTRES


@pytest.mark.parametrize("text", BAND_TABLES)
def test_band_tables_as_people_save_them(saved, text):
    np.testing.assert_array_equal(read_band_table(saved(text)), [CENTRES, WIDTHS])


def test_tables_of_one_band_and_across_the_page(saved):
    for text in ("center_nm,fwhm_nm\n550,40\n", "550,40\n"):
        np.testing.assert_array_equal(read_band_table(saved(text)), [[550], [40]])
    centres = list(range(400, 500, 10))
    text = f"centre,{','.join(map(str, centres))}\nfwhm{',5' * 10}\n"
    np.testing.assert_array_equal(read_band_table(saved(text)), [centres, [5] * 10])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wavelength\n", "no numbers"),
        ("400\n5OO\n600\n", "`5OO` on line 2"),
        ("band,wl\n1,400\n2,\n3,600\n", "line 3"),
        ("fwhm,band,centre\n9.5,B1,400\n10,B2,1003.5,12,B3,995\n", "line 3"),
        ("B1,400\nB2,500\nTotal,900\n", "`Total` on line 3"),
        ("1\n2\n3\n", "numbers the bands"),
        ("400\n0.5\n600\n", "band 1 .* 0.5"),
        ("400,12\n410,15\n", "one number or two"),
        ("400.0,410.0\n410.0,420.0\n", "which is which"),
        ("wavenumber\n4000\n3990\n", "in wavenumber"),
    ],
)
def test_unclear_wavelengths_are_refused(saved, text, message):
    with pytest.raises(InputError, match=f"données 1.CSV.*{message}"):
        read_wavelengths(saved(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("400\n500\n", "no band widths"),
        ("center,fwhm\n400,0\n500,9\n", "width of 0"),
        ("4OO,9\n500,9\n600,9\n", "line 1"),
    ],
)
def test_unusable_band_tables_are_refused(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_band_table(saved(text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.txt", "007/a.tif\nforêt, 2.tif\n0"),
        ("train.txt", "File name\n\n007\\a.tif \n# kept by hand\n./forêt, 2.tif\n0\n\n"),
        ("train.CSV", 'id\n007/a.tif\n"forêt, 2.tif"\n0\n'),
        ("train.csv", ',0\n0,007/a.tif\n1,"forêt, 2.tif"\n2,0\n'),
        ("train.csv", "Split A;;\nid;image;cloud\n1;007/a.tif;0,1\n2;forêt, 2.tif;0\n3;0;\n;;\n"),
    ],
)
def test_names_as_people_save_them(saved, name, text):
    assert read_names(saved(text, name)) == ["007/a.tif", "forêt, 2.tif", "0"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name\n\n", "no names"),
        ("a\nb\na\n", "a on lines 1 and 3"),
        ("a,b\nc,d\n", "several columns"),
        ("name,x\n,1\n", "line 2"),
    ],
)
def test_unclear_names_are_refused(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_names(saved(text))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_names_in_another_encoding_are_refused(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("forêt\n", encoding=encoding)
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_names(tmp_path / "a.txt")
